"""How a conversation lies in a session: its entries are messages, and its record is the latest state."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

from pydantic import TypeAdapter
from pydantic_ai.conversation_store import ConversationEntry, ConversationRecord
from pydantic_ai.messages import ModelMessage, ModelMessagesTypeAdapter

from agentstate import (
    FormatError,
    InvalidValue,
    LoadOptions,
    Message,
    SessionMeta,
    SessionStore,
    State,
)
from agentstate.context.live import viewing
from agentstate.formats import pydantic_ai
from agentstate.log.views import load_or_empty, off_loop

T = TypeVar("T")

RECORD = "agentstate.pydantic_ai"
_LINK = "pydantic_ai_entry"
_RECORDS = TypeAdapter(ConversationRecord)


class Stored(NamedTuple):
    """A session's metadata and record as of one moment. `deleted` marks a delete that is under way."""

    meta: SessionMeta
    record: ConversationRecord | None = None
    deleted: bool = False

    @property
    def revision(self) -> str | None:
        """The record's revision, if there is a record."""
        return self.record.revision if self.record else None


async def read(store: SessionStore, id: str) -> Stored:
    """The latest record."""
    meta, states = await load_or_empty(
        store, id, LoadOptions(entry_types=[f"state:{RECORD}"], last_n_entries=1)
    )
    if not states or not isinstance(state := states[0], State):
        return Stored(meta)
    if state.data is None:
        return Stored(meta, deleted=True)
    return Stored(meta, _load(_RECORDS, state.data | {"conversation_id": id}))


def record_state(record: ConversationRecord) -> State:
    """The record without its id, which is the session's, so that a copy of the session is a conversation too."""
    return State(_dump(_RECORDS, record, exclude={"conversation_id"}), RECORD)


def dump_messages(*messages: ModelMessage) -> list[dict[str, Any]]:
    """The framework's own JSON form."""
    dumped: list[dict[str, Any]] = _dump(ModelMessagesTypeAdapter, list(messages))
    return dumped


def load_messages(dumped: object) -> list[ModelMessage]:
    """The inverse of `dump_messages`."""
    return _load(ModelMessagesTypeAdapter, dumped)


def as_stored(message: ModelMessage) -> ModelMessage:
    """The message as it would be loaded: a dataclass that a tool returned is a dict then, for example."""
    return load_messages(dump_messages(message))[0]


def _load(adapter: TypeAdapter[T], value: object) -> T:
    try:
        return adapter.validate_python(value)
    except ValueError as error:
        raise FormatError(f"Pydantic AI cannot read what is stored: {error}") from error


def _dump(adapter: TypeAdapter[Any], value: object, **options: Any) -> Any:
    try:
        return adapter.dump_python(value, mode="json", **options)
    except ValueError as error:
        raise InvalidValue(f"Pydantic AI cannot write this as JSON: {error}") from error


def to_message(entry: ConversationEntry) -> Message:
    """An entry as a message that knows its id and its parent's."""
    (message,) = pydantic_ai.decode(dump_messages(entry.message))
    message.extra = (message.extra or {}) | {_LINK: {"id": entry.id, "parent_id": entry.parent_id}}
    return message


async def to_entries(messages: Sequence[Message]) -> list[ConversationEntry]:
    """The inverse of `to_message`."""
    return await off_loop(len(messages), lambda: _entries(_dumped(messages)))


async def live_entries(store: SessionStore, id: str, head_id: str) -> list[ConversationEntry] | None:
    """The history up to an entry, if that is just the session's live messages, which are kept between runs."""
    async with viewing(store, id) as view:
        try:
            dumped = await view.encoded(_dumped, mended=False) if view.is_whole else []
        except (FormatError, ValueError):  # Somebody else's message, which need not be part of this history.
            return None
    ids = [None, *(link.get("id") for link, _ in dumped)]
    if ids[-1] != head_id or [link.get("parent_id", "") for link, _ in dumped] != ids[:-1]:
        return None
    return await off_loop(len(dumped), lambda: _entries(dumped))


def _dumped(messages: Sequence[Message]) -> list[Any]:
    """Each message's link, and its JSON form."""
    return [*zip(map(_link, messages), pydantic_ai.encode(messages), strict=True)]


def _entries(dumped: list[Any]) -> list[ConversationEntry]:
    entries: list[ConversationEntry] = []
    for start in range(0, len(dumped), 100):  # Each piece holds the interpreter's lock.
        links, messages = zip(*dumped[start : start + 100], strict=True)
        pairs = zip(links, load_messages([*messages]), strict=True)
        entries += [ConversationEntry(**link, message=message) for link, message in pairs]
    return entries


def _link(message: Message) -> dict[str, Any]:
    link: dict[str, Any] = (message.extra or {}).get(_LINK, {})
    return link


async def chain(store: SessionStore, id: str, head_id: str, limit: int | None) -> list[Message] | None:
    """The last `limit` messages up to an entry, on any branch. None if the session lacks one of them."""
    # The end of the log is enough, unless the conversation has just changed branches.
    for last in (None,) if limit is None else (limit, None):
        loaded = await store.session(id).entries(LoadOptions(entry_types=[Message], last_n_entries=last))
        by_id = {_link(each).get("id"): each for each in loaded if isinstance(each, Message)}
        found: list[Message] = []
        wanted: str | None = head_id
        while wanted is not None and len(found) != limit and wanted in by_id:
            found.append(by_id.pop(wanted))
            wanted = _link(found[-1])["parent_id"]
        if wanted is None or len(found) == limit:
            return found[::-1]
    return None
