"""The turns that a view holds and the log does not. Changing a text here costs every user their prompt cache."""

from agentstate.records.base import EPOCH
from agentstate.records.entries import Message

OPENING = "[The conversation starts here.]"
CONTINUE = "[Continue from where you left off.]"
COMPACTED = "[Earlier turns were compacted. Continue from where you left off.]"
FAILED = "[The tool failed.]"
INTERRUPTED = (
    "[Interrupted: the outcome of this call is unknown. Check whether it took effect before repeating it.]"
)

NO_TIME = EPOCH
"""The timestamp of a made-up message, so that two views of one log are equal."""


def note(text: str) -> Message:
    """A user turn that nobody typed."""
    return Message.user(text, timestamp=NO_TIME)
