"""A session's resumable states."""

from agentstate.session.history import History


class Resumable(History):
    """The part of `Session` for resumable states."""
