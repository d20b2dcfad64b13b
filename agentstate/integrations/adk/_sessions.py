"""ADK's sessions on the log. Shared state is in owners' memories."""

import contextlib
import time
import uuid
from collections.abc import Sequence
from urllib.parse import quote, unquote

from google.adk.errors import StaleSessionError
from google.adk.errors.already_exists_error import AlreadyExistsError
from google.adk.errors.session_not_found_error import SessionNotFoundError
from google.adk.events import Event
from google.adk.sessions import BaseSessionService, Session
from google.adk.sessions._session_util import extract_json_safe_state_delta
from google.adk.sessions.base_session_service import GetSessionConfig, ListSessionsResponse

from agentstate.backends.base import key_digest
from agentstate.errors import InvalidValue, SequenceConflict
from agentstate.integrations import checked_store
from agentstate.integrations.adk._events import (
    NAME,
    Json,
    entry_of,
    event_of,
    fields_of,
    is_rewind,
    open_confirmations,
    scope_of,
)
from agentstate.log import views
from agentstate.memory.index import Index
from agentstate.memory.items import Items, writing
from agentstate.records.base import now_utc
from agentstate.records.entries import Message, Rewind, SessionEntry, State
from agentstate.records.meta import MAX_ID_LENGTH, LoadOptions, SessionMeta
from agentstate.records.values import copied
from agentstate.runs.tool_journal import ToolJournal
from agentstate.stores import SessionStore

_EVENTS: list[str | type[SessionEntry]] = [Message, f"custom:{NAME}"]
_STATE = [f"state:{NAME}"]


def store_id(app_name: str, user_id: str, session_id: str) -> str:
    """The store's id for a session, since ADK's is unique only for one user of one app."""
    id = "/".join(quote(each, safe="@", errors="surrogatepass") for each in (app_name, user_id, session_id))
    return id if len(id) <= MAX_ID_LENGTH else f"{id[:100]}~{key_digest(id).hex()}"


class AgentStateSessionService(BaseSessionService):
    """ADK's session service. A session's id in the store is `app/user/session`, and its owner is the user.

    Args:
        store: Where the sessions are.
    """

    def __init__(self, store: SessionStore) -> None:
        self._store = checked_store(store)

    async def create_session(
        self, *, app_name: str, user_id: str, state: Json | None = None, session_id: str | None = None
    ) -> Session:
        """A new session of `user_id` in `app_name`, with a `state` and a `session_id` if they are given.

        Raises:
            AlreadyExistsError: The id is taken.
        """
        session = Session(
            app_name=app_name, user_id=user_id, id=(session_id or "").strip() or str(uuid.uuid4())
        )
        record = _changed({"state": {}, "time": time.time()}, [state or {}])
        await self._create(session, record, [])
        return await self._filled(session, record, share=True)

    async def _create(self, session: Session, record: Json, events: Sequence[Event]) -> None:
        id = store_id(session.app_name, session.user_id, session.id)
        meta = SessionMeta(
            id, owner=session.user_id, metadata={"adk_app": session.app_name, "adk_id": session.id}
        )
        meta.version = (await self._store.capabilities()).version
        entries: list[SessionEntry] = [State(record, NAME)]
        starts: dict[str, int] = {}
        for event in events:
            if invocation := event.actions.rewind_before_invocation_id:
                entries.append(Rewind(starts.get(invocation, len(entries))))
            starts.setdefault(event.invocation_id, len(entries))
            entries.append(entry_of(event))
        try:
            meta = await self._store.save(id, meta, entries)
        except SequenceConflict as error:
            raise AlreadyExistsError(f"Session with id {session.id} already exists.") from error
        _mark(session, meta, None)

    async def get_session(
        self, *, app_name: str, user_id: str, session_id: str, config: GetSessionConfig | None = None
    ) -> Session | None:
        """The session `session_id` of `user_id` in `app_name`, with the events that `config` selects, or None."""
        config = config or GetSessionConfig()
        session = Session(app_name=app_name, user_id=user_id, id=session_id.strip())
        since, count = config.after_timestamp, config.num_recent_events
        record, entries = await self._read(
            session, None if since is not None or count is None else max(count, 1)
        )
        if record is None:
            return None
        entries = await self._with_rewound(store_id(app_name, user_id, session.id), entries)
        events = await views.off_loop(len(entries), lambda: [*map(event_of, entries)])
        events = [each for each in events if since is None or each.timestamp >= since]
        session.events = events if count is None else events[max(len(events) - count, 0) :]
        return await self._filled(session, record)

    async def _read(self, session: Session, last: int | None) -> tuple[Json | None, list[SessionEntry]]:
        """A session's state and last events as of one moment. The session gets that revision and time."""
        id = store_id(session.app_name, session.user_id, session.id)
        meta, entries = await views.load_live(self._store, id, _EVENTS, last=last)
        states = views.readable(
            await views.load_live(self._store, id, _STATE, last=1, stop=meta.entry_count), State
        )
        if not states:
            return None, []
        _mark(session, meta, entries[-1].position if entries else None)
        record = states[0].data
        return record | {"time": fields_of(entries[-1])["timestamp"] if entries else record["time"]}, entries

    async def _with_rewound(self, id: str, live: list[SessionEntry]) -> list[SessionEntry]:
        """ADK applies its rewinds itself, so it also gets the events that they took out of the history."""
        found = {views.position_of(each): each for each in live}
        pending = [*filter(is_rewind, live)]
        while pending:
            before = LoadOptions(
                entry_types=[Rewind], before_position=pending.pop().position, last_n_entries=1
            )
            for rewind in views.readable(await self._store.load(id, before), Rewind):
                hidden = await views.load_live(
                    self._store, id, _EVENTS, start=rewind.to, stop=rewind.position
                )
                pending += [each for each in hidden.entries if is_rewind(each) and each.position not in found]
                found |= {views.position_of(each): each for each in hidden.entries}
        return [found[position] for position in sorted(found)]

    async def _rewind(self, id: str, invocation_id: str) -> int:
        """Take an invocation and all after it out of the history. Returns the new sequence."""
        meta, live = await views.load_live(self._store, id, _EVENTS)
        events = await self._with_rewound(id, live)
        starts = (views.position_of(e) for e in events if fields_of(e).get("invocation_id") == invocation_id)
        await self._store.session(id).rewind(next(starts, meta.entry_count))
        journal = ToolJournal(self._store.session(id), "ADK")  # What has run is still told to the model.
        unstarted = [
            each.key for each in await journal.calls() if each.status in ("needs_approval", "approved")
        ]
        return (await journal.collect(unstarted)).sequence

    async def list_sessions(self, *, app_name: str, user_id: str | None = None) -> ListSessionsResponse:
        """The sessions in `app_name` of `user_id`, or of all users, oldest update first and with no events."""
        found = []
        for meta in await self._store.list(owner=user_id, metadata={"adk_app": app_name}):
            session = Session(app_name=app_name, user_id=meta.owner or "", id=meta.metadata["adk_id"])
            if meta.id != store_id(app_name, session.user_id, session.id):  # A fork has the same metadata.
                session.id = unquote(meta.id.rpartition("/")[2])
            if meta.id == store_id(app_name, session.user_id, session.id):
                record, _ = await self._read(session, 1)
                found += [await self._filled(session, record)] if record else []
        found.sort(key=lambda each: (each.last_update_time, each.user_id, each.id))
        return ListSessionsResponse(sessions=found)

    async def delete_session(self, *, app_name: str, user_id: str, session_id: str) -> None:
        """Delete the session `session_id` of `user_id` in `app_name`, if there is one."""
        await self._store.delete(store_id(app_name, user_id, session_id.strip()))

    async def get_user_state(self, *, app_name: str, user_id: str) -> Json:
        """The state that the sessions of `user_id` in `app_name` share, without the prefix `user:`."""
        return await self._shared(app_name, user_id)

    async def append_event(self, session: Session, event: Event) -> Event:
        """`append_events`, for one `event` of the `session`."""
        return (await self.append_events(session, [event]))[0]

    async def append_events(self, session: Session, events: list[Event]) -> list[Event]:
        """Store those `events` that are not partial, all or none, and add them to the `session`.

        Raises:
            StaleSessionError: The store has events that the session has not seen.
            SessionNotFoundError: It has been deleted.
        """
        seen = {each.id: each for each in session.events}  # One that is delivered again is stored once.
        whole = [each for each in events if not each.partial and seen.get(each.id) != each]
        if not whole:
            return [*events]
        deltas = [each.actions.state_delta for each in whole]
        entries = [*map(entry_of, whole)]
        id, record = store_id(session.app_name, session.user_id, session.id), None
        sequence, _, revision = (session._storage_update_marker or "").partition(" ")
        rewound = whole[0].actions.rewind_before_invocation_id
        if any(each.actions.rewind_before_invocation_id for each in whole[1:]):
            raise InvalidValue("an event that rewinds must be the first of its batch")
        is_known = sequence.isdigit() and not any(deltas) and not rewound
        while True:
            if not is_known:
                now = Session(app_name=session.app_name, user_id=session.user_id, id=session.id)
                if (record := (await self._read(now, 1))[0]) is None:
                    raise SessionNotFoundError(f"Session {session.id} not found.")
                sequence, _, current = (now._storage_update_marker or "").partition(" ")
                if current != revision if revision else record["time"] > session.last_update_time:
                    raise StaleSessionError(
                        f"Session {session.id} has been modified in storage since it was loaded."
                    )
                record = _changed(record, deltas) if any(deltas) or rewound else None
                if rewound:  # A kill after this leaves the same history, with the state as it was then.
                    sequence, rewound = str(await self._rewind(id, rewound)), None
                    await self._read(session, 1)
                    revision = (session._storage_update_marker or "").partition(" ")[2]
            try:
                meta = await self._store.append(
                    id, [*([State(record, NAME)] if record else []), *entries], int(sequence)
                )
                break
            except SequenceConflict:  # Recorded calls and people's decisions are no events.
                is_known = False
        if record:
            await self._share(session, record)
        for event in whole:
            await super().append_event(session, event)
        _mark(session, meta, meta.entry_count - 1)
        session.last_update_time = whole[-1].timestamp
        return [*events]

    async def copy_from(self, service: BaseSessionService, app_name: str) -> int:
        """Copy the sessions of `app_name` that are not here yet from another `service`, and return how many."""
        count = 0
        for each in (await service.list_sessions(app_name=app_name)).sessions:
            if old := await service.get_session(app_name=app_name, user_id=each.user_id, session_id=each.id):
                record = _changed({"state": {}, "time": old.last_update_time}, [old.state])
                with contextlib.suppress(AlreadyExistsError):
                    await self._create(old.model_copy(), record, old.events)
                    await self._share(old, record)
                    journal = ToolJournal(self._store.session(store_id(app_name, old.user_id, old.id)), "ADK")
                    for call in open_confirmations(old).values():
                        await journal.request([call], scope_of(old, call.id))
                    count += 1
        return count

    # Shared state is written after the event that changes it. After a kill between the two, reading the session
    # writes it, and the idempotency key keeps that from undoing a later change.

    def _items(self, app_name: str, user_id: str | None) -> tuple[Items, str]:
        return Items(self._store, user_id or f"adk:{app_name}"), f"adk:state/{quote(app_name, safe='')}/"

    async def _shared(self, app_name: str, user_id: str | None) -> Json:
        items, prefix = self._items(app_name, user_id)
        held = (each for each in (await Index.of(items)).held(now_utc()) if each.state.key.startswith(prefix))
        return {each.state.key.removeprefix(prefix): copied(each.stored.value) for each in held}

    async def _share(self, session: Session, record: Json) -> None:
        for scope, user_id in (("app", None), ("user", session.user_id)):
            if delta := record[scope]:
                items, prefix = self._items(session.app_name, user_id)
                entries = [writing(prefix + key, value, texts=[]) for key, value in delta.items()]
                await items.write(entries, None, f"{record['change']} {scope}")

    async def _filled(self, session: Session, record: Json, *, share: bool = False) -> Session:
        async def shared() -> Json:
            scopes = (("app", None), ("user", session.user_id))
            return {
                f"{scope}:{key}": value
                for scope, user_id in scopes
                for key, value in (await self._shared(session.app_name, user_id)).items()
            }

        found = await shared()
        written = {
            f"{scope}:{key}": value for scope in ("app", "user") for key, value in record[scope].items()
        }
        if found | written != found and (share or (await self._store.capabilities()).rows):
            await self._share(session, record)
            found = await shared()
        session.state, session.last_update_time = copied(record["state"]) | found, record["time"]
        return session


def _changed(record: Json, deltas: Sequence[Json]) -> Json:
    """A session's own state after some deltas, with what they change of the shared state."""
    new = {
        "time": record["time"],
        "change": uuid.uuid4().hex,
        "state": {**record["state"]},
        "app": {},
        "user": {},
    }
    for scopes in map(extract_json_safe_state_delta, deltas):
        for name, scope in (("state", "session"), ("app", "app"), ("user", "user")):
            new[name].update(scopes[scope])
    return new


def _mark(session: Session, meta: SessionMeta, last_event: int | None) -> None:
    session._storage_update_marker = f"{meta.sequence} {meta.created_at.timestamp()}:{last_event}"
