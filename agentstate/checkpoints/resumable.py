"""A session to a `ResumableState`, and back."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from msgspec.structs import replace

from agentstate import formats
from agentstate.context.source import live_messages
from agentstate.errors import InvalidValue, SessionPaused, VersionError
from agentstate.log import checks, views
from agentstate.log.base import SessionLog
from agentstate.records.base import brief, now_utc
from agentstate.records.checkpoints import ResumableExportOptions, ResumableState
from agentstate.records.codec import encode_entry
from agentstate.records.entries import Custom, Message, Rewind, SessionEntry, billed
from agentstate.records.meta import LoadOptions, SessionMeta, format_session_id
from agentstate.records.parts import Part, ToolResult
from agentstate.records.runs import RunMark, open_mark
from agentstate.records.values import check_storable

_NAME = "agentstate.resumable"
_Time = Annotated[datetime, msgspec.Meta(tz=True)]


@dataclass
class Fields:
    """A session's fields in their JSON form, and what the latest restore put there."""

    meta: SessionMeta
    values: dict[str, Any] = field(default_factory=dict)
    restored_at: int = -1
    counted: list[str] = field(default_factory=list)


def restored(values: dict[str, Any], counted: list[str]) -> Custom:
    """Replaces all fields. Those named in `counted` already include the messages before this entry."""
    return Custom(_NAME, {"op": "restore", "value": values, "counted": counted})


def assigned(name: str, value: object) -> Custom:
    """Replaces one field, or empties it for None."""
    return Custom(_NAME, {"op": "set", "field": name, "value": value})


def put(name: str, key: str, value: object) -> Custom:
    """Sets one key of a field, or removes it for None."""
    return Custom(_NAME, {"op": "put", "field": name, "key": key, "value": value})


def pushed(name: str, value: object) -> Custom:
    """Adds an item to the end of a field."""
    return Custom(_NAME, {"op": "push", "field": name, "value": value})


async def load(log: SessionLog, id: str) -> Fields:
    """The fields after all live changes."""
    loaded = await views.load_live(log, id, [f"custom:{_NAME}"])
    fields = Fields(loaded.meta)
    for entry in views.readable(loaded, Custom):
        match entry.data:
            case {"op": "restore", "value": values, "counted": counted}:
                fields = Fields(loaded.meta, values, views.position_of(entry), counted)
            case {"op": "set", "field": name, "value": None}:
                fields.values.pop(name, None)
            case {"op": "set", "field": name, "value": value}:
                fields.values[name] = value
            case {"op": "put", "field": name, "key": key, "value": None}:
                fields.values.get(name, {}).pop(key, None)
            case {"op": "put", "field": name, "key": key, "value": value}:
                fields.values.setdefault(name, {})[key] = value
            case {"op": "push", "field": name, "value": value}:
                fields.values.setdefault(name, []).append(value)
            case _:
                raise VersionError(
                    f"the change at position {entry.position} of session {id!r} has a shape that this "
                    "release does not know: upgrade agentstate"
                )
    return fields


class _Task(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    id: str
    subject: str
    description: str
    status: Literal["pending", "in_progress", "completed"]
    active_form: str | None = None
    owner: str | None = None
    blocked_by: list[str] = []
    blocks: list[str] = []
    metadata: dict[str, Any] = {}
    created_at: _Time
    updated_at: _Time


def whole_task(id: str, task: dict[str, Any]) -> dict[str, Any]:
    """A task with its defaults filled in. Starweaver drops an invalid task in silence, so it is refused here."""
    if not isinstance(task, dict):
        raise InvalidValue(f"task must be a dict, not {brief(task)}")
    check_storable(task, "task")
    now = msgspec.to_builtins(now_utc())
    whole = {"description": "", "status": "pending", "created_at": now, **task, "id": id, "updated_at": now}
    try:
        msgspec.convert(whole, _Task)
    except msgspec.ValidationError as error:
        raise InvalidValue(f"task {brief(id)} is not valid: {error}") from error
    return whole


_LEDGER = "usage_snapshot_entries"
_CURATED = (
    "agent_id",
    "session_id",
    "subagent_history",
    "user_prompts",
    "previous_assistant_response_reference",
    "steering_messages",
    "handoff_message",
    "deferred_tool_metadata",
    "agent_registry",
    "auto_load_files",
    "tasks",
    "notes",
    "tool_search_loaded_tools",
    "tool_search_loaded_namespaces",
    _LEDGER,
)


class _Agent(NamedTuple):
    """A session's fields and messages, as of one moment."""

    fields: Fields
    messages: list[Message]

    def since_restore(self) -> list[Message]:
        return [each for each in self.messages if views.position_of(each) > self.fields.restored_at]

    def not_counted_in(self, name: str) -> list[Message]:
        return self.since_restore() if name in self.fields.counted else self.messages


async def _with_messages(log: SessionLog, fields: Fields) -> _Agent:
    return _Agent(fields, await live_messages(log, fields.meta, 0, fields.meta.entry_count))


def _raise(error: Exception) -> None:
    raise error


async def _children(log: SessionLog, id: str) -> dict[str, Fields]:
    """The subagents' sessions by agent id. A fork has a parent too, but is no subagent."""
    found: dict[str, Fields] = {}
    metas = await log.list(parent_id=id, on_error=_raise)
    for meta in sorted(metas, key=lambda meta: (meta.created_at, meta.id)):
        if meta.parent_position is None:
            fields = await load(log, meta.id)
            agent = fields.values.get("agent_id", meta.id)
            found[meta.id if agent in found else agent] = fields
    return found


async def export(log: SessionLog, id: str, options: ResumableExportOptions | None) -> ResumableState:
    """The session's state."""
    options = ResumableExportOptions() if options is None else options
    if not isinstance(options, ResumableExportOptions):
        raise InvalidValue(f"options must be ResumableExportOptions, not {brief(options)}")
    main = await _with_messages(log, await load(log, id))
    defaults = {"agent_id": "main", "session_id": id, "conversation_id": f"conv_{id}"}
    state = formats.starweaver.decode_state(defaults | main.fields.values)
    children = {}
    if options.include_subagent() or options.include_usage_ledger():
        found = await _children(log, id)
        children = {agent: await _with_messages(log, fields) for agent, fields in found.items()}
    _add_history(state, main)
    _add_subagents(state, children)
    for agent, each in [(state.agent_id, main), *children.items()]:
        _add_to_ledger(state, agent, each.not_counted_in(_LEDGER))
    if not options.include_subagent():
        state.subagent_history, state.agent_registry = {}, {}
    if not options.include_usage_ledger():
        state.usage_snapshot_entries = {}
    if options.include_starweaver_extensions():
        return state
    return ResumableState(**{name: getattr(state, name) for name in _CURATED})


def _add_history(state: ResumableState, main: _Agent) -> None:
    state.message_history = main.messages
    state.usage = formats.starweaver.add_usage(state.usage, main.not_counted_in("usage"))
    state.started_at = state.started_at or main.fields.meta.created_at
    answered = {result.call_id for message in main.since_restore() for result in message.tool_results}
    state.pending_tool_returns = [each for each in state.pending_tool_returns if each.call_id not in answered]
    answer = None
    for message in main.messages:
        said: list[Part] = [part for part in message.parts if not isinstance(part, ToolResult)]
        if message.role == "assistant":
            answer = message.text or answer
        elif message.role == "user" and said and views.position_of(message) > main.fields.restored_at:
            state.user_prompts, state.previous_assistant_response_reference = said, answer


def _add_subagents(state: ResumableState, children: dict[str, _Agent]) -> None:
    own = state.agent_id
    state.agent_registry = state.agent_registry or {own: {"agent_id": own, "agent_name": own}}
    for agent, child in children.items():
        state.subagent_history[agent] = child.messages
        entry = {"agent_id": agent, "agent_name": child.fields.meta.title or agent, "parent_agent_id": own}
        state.agent_registry.setdefault(agent, entry)


def _add_to_ledger(state: ResumableState, agent: str, messages: list[Message]) -> None:
    """The ledger has one entry for each agent and model."""
    name = state.agent_registry.get(agent, {}).get("agent_name", agent)
    for message in billed(messages):
        model = message.model or "unknown"
        new = {"agent_id": agent, "agent_name": name, "model_id": model, "source": "model_request"}
        entry: dict[str, Any] = state.usage_snapshot_entries.setdefault(f"{agent}:{model}", new)
        zero = dict.fromkeys(("requests", "input_tokens", "output_tokens", "total_tokens"), 0)
        entry["usage"] = zero | formats.starweaver.add_usage(entry.get("usage", {}), [message])
        if message.cost is not None:
            pricing = entry.setdefault("estimate_pricing", {})
            micros = pricing.get("amount_micros_usd", 0) + round(message.cost * 1_000_000)
            pricing["amount_micros_usd"] = max(micros, 0)


async def restore(
    log: SessionLog, id: str, state: ResumableState, security: dict[str, Any] | None
) -> SessionMeta:
    """Make the session go on from `state`. Everything is checked before anything is written."""
    formats.starweaver.encode_state(state)
    checks.of_type(security, dict, "security")
    current = await load(log, id)
    security = current.values.get("security", {}) if security is None else security
    rest = replace(state, message_history=[], subagent_history={}, extra={}, security=security)
    counted = [name for name in ("usage", _LEDGER) if getattr(state, name)]
    own = await _batch(
        log, current.meta, state.message_history, formats.starweaver.encode_state(rest), counted
    )
    existing = await _children(log, id) if state.subagent_history else {}
    writes = []
    for agent, messages in state.subagent_history.items():
        meta = SessionMeta(format_session_id(), owner=current.meta.owner, parent_id=id)
        child = existing.get(agent, Fields(meta))
        values = child.values | {"agent_id": agent}
        values.pop("usage", None)
        in_ledger = [_LEDGER] if _LEDGER in counted else []
        writes.append((child.meta, await _batch(log, child.meta, messages, values, in_ledger)))
    # The parent comes last, so that it never shows a state whose subagents are missing.
    for meta, entries in writes:
        await (
            log.append(meta.id, entries, meta.sequence) if meta.sequence else log.save(meta.id, meta, entries)
        )
    return await log.append(id, own, current.meta.sequence)


async def _batch(
    log: SessionLog, meta: SessionMeta, messages: list[Message], values: dict[str, Any], counted: list[str]
) -> list[SessionEntry]:
    """The entries that restore one session."""
    entries: list[SessionEntry] = [*messages, restored(values, counted)]
    for index, entry in enumerate(entries):
        encode_entry(entry, f"message {index} of the state" if index < len(messages) else "state")
    if not messages or not meta.entry_count:
        return entries
    options = LoadOptions(entry_types=[RunMark, Rewind], last_n_entries=1)
    if open_mark((await views.load_or_empty(log, meta.id, options)).entries):
        raise SessionPaused(f"session {meta.id!r} has an open run: finish or abandon it before a restore")
    return [Rewind(0), *entries]
