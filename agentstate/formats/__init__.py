"""Outside formats, one module each, with `decode` and `encode`. The providers' also have `to_request`."""

from agentstate.formats import (
    anthropic,
    claude_code,
    gestura,
    langchain,
    openai_chat,
    openai_responses,
    pydantic_ai,
    starweaver,
    swink,
)

__all__ = [
    "anthropic",
    "claude_code",
    "gestura",
    "langchain",
    "openai_chat",
    "openai_responses",
    "pydantic_ai",
    "starweaver",
    "swink",
]
