"""The options that commands share, and how they become a store and a session."""

from pathlib import Path
from typing import Annotated

import typer

from agentstate import (
    AgentStateError,
    CorruptSession,
    InvalidValue,
    LoadOptions,
    SessionNotFound,
    SessionStore,
    connect,
)

_SHOWN_MATCHES = 5

StoreOption = Annotated[
    str | None,
    typer.Option(
        "--store",
        envvar="AGENTSTATE_STORE",
        metavar="LOCATION",
        help="A folder (JSONL) or a .db file (SQLite). Default: the user's data folder.",
    ),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print one JSON value, for scripts.")]
SessionArgument = Annotated[str, typer.Argument(metavar="SESSION", help="An id, or the start of one.")]


def existing_store(location: str | None) -> SessionStore:
    """The store for a command that must not take a mistyped path for an empty store."""
    store = connect(location)
    path = getattr(store, "path", None)
    if isinstance(path, Path):
        try:
            path.stat()
        except FileNotFoundError as error:
            raise InvalidValue(
                f"there is no store at {path}: the path does not exist; check --store or AGENTSTATE_STORE"
            ) from error
        except OSError as error:
            raise InvalidValue(f"the store at {path} cannot be opened: {error.strerror}") from error
    return store


async def resolve_id(store: SessionStore, prefix: str) -> str:
    """The session that has this id, or else the only one whose id starts with it."""
    try:
        await store.load(prefix, LoadOptions(last_n_entries=0))
    except SessionNotFound:
        pass
    else:
        return prefix
    errors: list[AgentStateError] = []
    ids = {meta.id for meta in await store.list(on_error=errors.append)}
    # A damaged session counts, or its prefix would quietly lead to another one.
    ids |= {error.session_id for error in errors if isinstance(error, CorruptSession) and error.session_id}
    matches = sorted(id for id in ids if id.startswith(prefix))
    if not matches:
        unread = f"; {len(errors)} could not be read, which `agentstate list` names" if errors else ""
        raise InvalidValue(f"no session has an id that starts with {prefix!r}{unread}")
    if len(matches) > 1:
        shown = ", ".join(matches[:_SHOWN_MATCHES]) + (", …" if len(matches) > _SHOWN_MATCHES else "")
        raise InvalidValue(f"{prefix!r} is the start of {len(matches)} ids: {shown}")
    return matches[0]
