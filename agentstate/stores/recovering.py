"""A store's calls for verifying and repairing."""

from agentstate.store.log import SessionLog


class Recovering(SessionLog):
    """The part of `SessionStore` for verifying and repairing."""
