"""Outside formats, one module each, with `decode` and `encode`."""

from agentstate.formats import anthropic, openai_chat, openai_responses

__all__ = ["anthropic", "openai_chat", "openai_responses"]
