"""A session's checkpoints and interrupts."""

from agentstate.session.history import History


class Checkpointing(History):
    """The part of `Session` for checkpoints and interrupts."""
