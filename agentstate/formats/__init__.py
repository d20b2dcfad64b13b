"""Outside formats, one module each, with `decode`, `encode` and `to_request`."""

from agentstate.formats import anthropic, openai_chat, openai_responses

__all__ = ["anthropic", "openai_chat", "openai_responses"]
