"""A session to a `ResumableState`, and back."""

from typing import Any, NamedTuple

from msgspec.structs import replace

from agentstate.errors import InvalidValue, SessionPaused
from agentstate.formats import starweaver
from agentstate.formats._starweaver_messages import add_usage
from agentstate.records.base import brief
from agentstate.records.codec import encode_entry
from agentstate.records.entries import Message, Rewind, SessionEntry
from agentstate.records.meta import LoadOptions, SessionMeta, format_session_id
from agentstate.records.parts import Part, ToolResult
from agentstate.records.resumable import ResumableExportOptions, ResumableState
from agentstate.records.runs import RunMark
from agentstate.snapshots import resumable_fields
from agentstate.snapshots.resumable_fields import Fields
from agentstate.store import checks, views
from agentstate.store.log import SessionLog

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
    loaded = await views.load_live(log, fields.meta.id, [Message], stop=fields.meta.entry_count)
    views.check_same_log(fields.meta, loaded.meta)
    return _Agent(fields, views.readable(loaded, Message))


def _raise(error: Exception) -> None:
    raise error


async def _children(log: SessionLog, id: str) -> dict[str, Fields]:
    """The subagents' sessions by agent id. A fork has a parent too, but is no subagent."""
    found: dict[str, Fields] = {}
    metas = await log.list(parent_id=id, on_error=_raise)
    for meta in sorted(metas, key=lambda meta: (meta.created_at, meta.id)):
        if meta.parent_position is None:
            fields = await resumable_fields.load(log, meta.id)
            agent = fields.values.get("agent_id", meta.id)
            found[meta.id if agent in found else agent] = fields
    return found


async def export(log: SessionLog, id: str, options: ResumableExportOptions | None) -> ResumableState:
    """The session's state."""
    options = ResumableExportOptions() if options is None else options
    if not isinstance(options, ResumableExportOptions):
        raise InvalidValue(f"options must be ResumableExportOptions, not {brief(options)}")
    main = await _with_messages(log, await resumable_fields.load(log, id))
    defaults = {"agent_id": "main", "session_id": id, "conversation_id": f"conv_{id}"}
    state = starweaver.decode_state(defaults | main.fields.values)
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
    state.usage = add_usage(state.usage, main.not_counted_in("usage"))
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
    for message in messages:
        if message.usage is None and message.cost is None:
            continue
        model = message.model or "unknown"
        new = {"agent_id": agent, "agent_name": name, "model_id": model, "source": "model_request"}
        entry: dict[str, Any] = state.usage_snapshot_entries.setdefault(f"{agent}:{model}", new)
        zero = dict.fromkeys(("requests", "input_tokens", "output_tokens", "total_tokens"), 0)
        entry["usage"] = zero | add_usage(entry.get("usage", {}), [message])
        if message.cost is not None:
            pricing = entry.setdefault("estimate_pricing", {})
            micros = pricing.get("amount_micros_usd", 0) + round(message.cost * 1_000_000)
            pricing["amount_micros_usd"] = max(micros, 0)


async def restore(
    log: SessionLog, id: str, state: ResumableState, security: dict[str, Any] | None
) -> SessionMeta:
    """Make the session go on from `state`. Everything is checked before anything is written."""
    starweaver.encode_state(state)
    checks.of_type(security, dict, "security")
    current = await resumable_fields.load(log, id)
    security = current.values.get("security", {}) if security is None else security
    rest = replace(state, message_history=[], subagent_history={}, extra={}, security=security)
    counted = [name for name in ("usage", _LEDGER) if getattr(state, name)]
    own = await _batch(log, current.meta, state.message_history, starweaver.encode_state(rest), counted)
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
    entries: list[SessionEntry] = [*messages, resumable_fields.restored(values, counted)]
    for index, entry in enumerate(entries):
        encode_entry(entry, f"message {index} of the state" if index < len(messages) else "state")
    if not messages or not meta.entry_count:
        return entries
    options = LoadOptions(entry_types=[RunMark, Rewind], last_n_entries=1)
    for mark in (await views.load_or_empty(log, meta.id, options)).entries:
        if isinstance(mark, RunMark) and mark.is_open:
            raise SessionPaused(f"session {meta.id!r} has an open run: finish or abandon it before a restore")
    return [Rewind(0), *entries]
