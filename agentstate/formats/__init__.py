"""Outside formats, one module each, with `decode`, `encode` and `to_request`."""

from agentstate.formats import anthropic, gestura, openai_chat, openai_responses, starweaver

__all__ = ["anthropic", "gestura", "openai_chat", "openai_responses", "starweaver"]
