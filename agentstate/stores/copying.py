"""A store's calls for iterating and copying."""

from agentstate.store.log import SessionLog


class Copying(SessionLog):
    """The part of `SessionStore` for iterating and copying."""
