"""A paused `RunState` in the log."""

from agentstate import (
    Custom,
    Interrupt,
    InterruptState,
    LoadOptions,
    NotPaused,
    Session,
    SessionEntry,
    State,
)

_PAUSE = "agentstate.openai_agents.pause"
_CLAIM = "agentstate.openai_agents.claim"


def saving(session: Session, text: str) -> list[SessionEntry]:
    """The entries that store a pause. The interrupt keeps `prune` away."""
    return [State({"session": session.id, "state": text}, _PAUSE), Interrupt(InterruptState())]


def clearing() -> list[SessionEntry]:
    """The entries that end a pause."""
    return [State(None, _PAUSE), Interrupt()]


def claiming() -> SessionEntry:
    """The entry that says that the pause's tools may have started."""
    return Custom(_CLAIM)


async def load(session: Session) -> State | None:
    """The pause. A fork does not take it along, and a rewind does not bring back one that was used."""
    for latest in await session.entries(LoadOptions(entry_types=[f"state:{_PAUSE}"], last_n_entries=1)):
        if isinstance(latest, State) and latest.data and latest.data["session"] == session.id:
            return latest if await session.load_state(key=_PAUSE) == latest.data else None
    return None


async def require(session: Session) -> State:
    """The pause, or `NotPaused`."""
    if (pause := await load(session)) is None:
        raise NotPaused(f"session {session.id!r} has no paused RunState: none was stored, or it was used")
    return pause


async def was_claimed(session: Session, pause: State) -> bool:
    """Whether anybody has been handed this pause to resume."""
    options = LoadOptions(entry_types=[f"custom:{_CLAIM}"], after_position=pause.position, last_n_entries=1)
    return bool(await session.entries(options))
