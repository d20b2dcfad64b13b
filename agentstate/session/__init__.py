"""One session's features, behind one object."""

from agentstate.session.checkpointing import Checkpointing
from agentstate.session.resumable import Resumable
from agentstate.session.running import Running
from agentstate.session.viewing import Viewing


class Session(Viewing, Running, Checkpointing, Resumable):
    """A handle on one session of a store. It holds no state, and a session not yet written reads as empty."""
