"""The SDK's `Session`, and the pause that is stored in it."""

import contextlib
import json
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import dropwhile
from typing import Any, TypeAlias, TypeVar, cast

from agents import (
    Agent,
    FunctionTool,
    ModelBehaviorError,
    RunState,
    SessionSettings,
    ToolApprovalItem,
    TResponseInputItem,
    UserError,
)
from agents.memory import SessionABC
from agents.memory.session_settings import coerce_session_settings, resolve_session_limit

from agentstate import (
    Custom,
    Interrupt,
    InvalidValue,
    JournalCall,
    LoadOptions,
    Message,
    NotPaused,
    Rewind,
    RunMark,
    RunSuperseded,
    SequenceConflict,
    Session,
    SessionBusy,
    SessionEntry,
    SessionPaused,
    SessionStore,
    State,
    SummarizingCompactor,
    ToolCall,
)
from agentstate.context.turns import INTERRUPTED
from agentstate.errors import WrongType
from agentstate.integrations import checked_store
from agentstate.integrations.openai_agents import _items
from agentstate.integrations.openai_agents._calls import Calls, ToolEffect, as_effect, tool_call, was_redacted
from agentstate.log.redactor import REDACTED
from agentstate.log.views import off_loop
from agentstate.records.base import brief

T = TypeVar("T")
Change: TypeAlias = tuple[list[JournalCall], list[SessionEntry], T]
"""The calls to close, the entries to append, and the value to return."""

RECORDED = "_agentstate_recorded"
"""An attribute of the tools and agents that `recorded` has made."""

_OWN = "agentstate.openai_agents."
_PAUSE = f"{_OWN}pause"
_CLAIM = f"{_OWN}claim"
_NOT_RUN = "[Not run: its arguments held a secret, which has been erased.]"


@dataclass
class _Replacing:
    """Makes the next `add_items` replace the history from `start` on, if that still ends in `expected`.

    The oldest items go too, as far as `has_expired` says so of them.
    """

    session_id: str
    start: int
    expected: list[Message] | None
    has_expired: Callable[[TResponseInputItem], bool] | None = None
    is_done: bool = False


_replacing: ContextVar[_Replacing | None] = ContextVar("agentstate_replacing", default=None)


@dataclass
class _Snapshot:
    """What `OpenAIResponsesCompactionSession` asks of a session that can replace its newest items atomically."""

    items: list[TResponseInputItem]
    complete: bool
    replace_suffix: Callable[[int, list[TResponseInputItem]], Awaitable[bool]]


class AgentStateSession(SessionABC):
    """A session for `Runner.run(..., session=)`. Use one object for one run at a time.

    Args:
        store: Where to keep the history.
        session_id: The session's id in the store.
        session_settings: The SDK's settings, or a dict of them.
        compactor: With one, the model gets the compacted view, unless a limit is set.

    Attributes:
        session_id: The session's id in the store.
        session_settings: The SDK's settings, whose `limit` is the default of `get_items`.
        session: The agentstate session underneath.

    Raises:
        InvalidValue: `store` is not a `SessionStore`, `session_id` is not a valid id, or the settings are wrong.
    """

    def __init__(
        self,
        store: SessionStore,
        session_id: str,
        *,
        session_settings: SessionSettings | dict[str, Any] | None = None,
        compactor: SummarizingCompactor | None = None,
    ) -> None:
        self.session: Session = checked_store(store).session(session_id)
        self.session_id = session_id
        try:
            settings = None if session_settings is None else coerce_session_settings(session_settings)
        except (TypeError, ValueError) as error:
            raise WrongType(f"session_settings: {error}") from error
        self.session_settings: SessionSettings | None = settings
        self._compactor = compactor
        self._calls = Calls(self.session)
        self._hold: RunMark | None = None
        self._is_claimed = False
        self._was_stored = False  # Whether the present run has seen the session in the store.

    async def get_items(self, limit: int | None = None) -> list[TResponseInputItem]:
        """The history, oldest first.

        Args:
            limit: Give only so many of the newest items, with the calls and reasoning that those belong to.
                A negative one is no limit. By default, that of the settings.

        Raises:
            InvalidValue: `limit` is not an integer.
            BudgetTooSmall: The compactor cannot fit the view into its budget.
        """
        self._calls.note_read()
        self._was_stored = False
        limit = resolve_session_limit(limit, self.session_settings)
        if not isinstance(limit, int | None):
            raise WrongType(f"limit must be an integer or None, not {brief(limit)}")
        if window := self._take_history_window():
            # Tells the runner of a cut history through any wrapper, so that it mends the edge.
            window.limit = limit
        if limit is None or limit < 0:
            return await _items.history(self.session, self._compactor)
        messages = await _items.newest(self.session, limit) if limit else []
        return await off_loop(len(messages), lambda: _items.encode(messages))

    _windowed_get_items = get_items

    async def add_items(self, items: list[TResponseInputItem]) -> None:
        """Store a batch atomically, which uses up a pause.

        Args:
            items: Responses items, or any other JSON values.

        Raises:
            InvalidValue: An item cannot be stored.
            SessionPaused: They hold a new prompt, and the session has a pause that this object has not claimed.
            RunSuperseded: This object's claim or turn was taken over, or the session was deleted during the run.
        """
        messages = _items.decode(items)
        if (replacing := _replacing.get()) and replacing.session_id == self.session.id:
            replacing.is_done = await self._commit(lambda: self._replacement(replacing, messages))
            return
        if not messages:
            return
        is_opaque = all(map(_items.opaque, messages))
        self._was_stored &= is_opaque or all(each.role != "user" for each in messages)

        async def decide() -> Change[None]:
            await self._check_hold()
            entries: list[SessionEntry] = []
            if await _load_pause(self.session):
                if not self._is_claimed and (is_opaque or any(each.role == "user" for each in messages)):
                    raise SessionPaused(f"session {self.session_id!r} {_waits_for(await self._calls.open())}")
                entries += _ending_pause()
            # The items come last, so that popping them leaves the rest in force.
            return await self._calls.passed(messages, is_opaque=is_opaque), [*entries, *messages], None

        await self._commit(decide)

    async def pop_item(self) -> TResponseInputItem | None:
        """Rewind to before the newest item and return it, or None if there is none. It stays in the log."""

        async def decide() -> Change[Any]:
            for message in await self.session.messages(last=1):
                item = next(reversed(_items.encode([message])), None)
                return await self._calls.unrequested(), [Rewind(message.position or 0)], item
            return [], [], None

        return cast(TResponseInputItem | None, await self._commit(decide))

    async def clear_session(self) -> None:
        """Rewind to the start. The items stay in the log; `store.delete` erases them."""
        if (await self.session.meta()).entry_count:
            await self.session.rewind(0)
            await self._drop_requests()

    # Without these two, `OpenAIResponsesCompactionSession` clears the history and then adds the summary.

    async def _get_compaction_snapshot(
        self, limit: int, *, prune_prefix: Callable[[TResponseInputItem], bool] | None = None
    ) -> _Snapshot | None:
        if type(self).get_items is not AgentStateSession.get_items:
            return None  # Its items may not be the stored ones.
        messages = await self.session.messages(last=limit + 1)
        pairs = [(message, item) for message in messages for item in _items.encode([message])]
        newest = pairs[-limit:]

        async def replace_suffix(start: int, output: list[TResponseInputItem]) -> bool:
            if not (suffix := newest[start:]):
                return False
            first, before = suffix[0][0], pairs[: -len(suffix)]
            if before and before[-1][0] is first:
                return False  # Only whole messages can be replaced.
            expected = [each for each in messages if (each.position or 0) >= (first.position or 0)]
            replacing = _Replacing(self.session.id, first.position or 0, expected, prune_prefix)
            return await self._replace(replacing, output)

        return _Snapshot(
            [item for _, item in newest], max(len(messages), len(pairs)) <= limit, replace_suffix
        )

    async def _atomic_replace_items(self, items: list[TResponseInputItem]) -> bool:
        return await self._replace(_Replacing(self.session.id, 0, None), items)

    async def _replace(self, replacing: _Replacing, items: list[TResponseInputItem]) -> bool:
        """It goes through `add_items`, so that a subclass that transforms items does so here too."""
        token = _replacing.set(replacing)
        try:
            await self.add_items(items)
        finally:
            _replacing.reset(token)
        return replacing.is_done

    async def _replacement(self, replacing: _Replacing, messages: list[Message]) -> Change[bool]:
        """A rewind, the state and the pause that it would take back, and the new items."""
        await self._check_hold()
        if (
            replacing.expected
            and await self.session.messages(last=len(replacing.expected)) != replacing.expected
        ):
            return [], [], False
        start = replacing.start
        if has_expired := replacing.has_expired:
            older = [each for each in await self.session.messages() if (each.position or 0) < start]
            kept = [*dropwhile(lambda each: any(map(has_expired, _items.encode([each]))), older)]
            if len(kept) < len(older):
                start, messages = 0, [*kept, *messages]
        states = await self.session.entries(LoadOptions(entry_types=[State], after_position=start - 1))
        entries: list[SessionEntry] = [Rewind(start)] if (await self.session.meta()).entry_count else []
        for key in dict.fromkeys(each.key for each in states if isinstance(each, State)):
            if not (key or "").startswith(_OWN):
                entries.append(State(await self.session.load_state(key=key), key))
        entries += messages
        if (pause := await _load_pause(self.session)) and (pause.position or 0) >= start:
            entries.append(State(pause.data, _PAUSE))
            entries += [Custom(_CLAIM)] if await _was_claimed(self.session, pause) else []
        return [], entries, True

    async def pause(self, state: RunState[Any, Any], **options: Any) -> None:
        """Store a run that waits for approvals, which `store.pending()` then lists.

        Args:
            state: The run's `result.to_state()`.
            **options: For its `to_string`.

        Raises:
            InvalidValue: The state has no interruptions.
            RunSuperseded: This object's claim or turn was taken over.
        """
        if not isinstance(state, RunState) or not state.get_interruptions():
            raise InvalidValue("pause takes result.to_state() of a run that has interruptions")
        entry = State({"session": self.session.id, "state": state.to_string(**options)}, _PAUSE)

        async def decide() -> Change[None]:
            await self._check_hold()
            return await self._calls.delivered(), [entry], None  # The state holds their outputs.

        # The state comes first. After a kill between the two, the next claim makes the requests.
        await self._commit(decide)
        await self._drop_requests([each.key for _, each in await self._requests(state)])

    async def interruptions(self, agent: Agent[Any], **options: Any) -> list[ToolApprovalItem]:
        """The calls that the stored pause waits on, without claiming it. Without a pause, there are none.

        Args:
            agent: The agent that the run started with.
            **options: For `RunState.from_string`.
        """
        if (pause := await _load_pause(self.session)) is None:
            return []
        return (await _restore(agent, pause, options)).get_interruptions()

    @contextlib.asynccontextmanager
    async def turn(self, *, force: bool = False) -> AsyncIterator[None]:
        """Hold the session, in `async with`, so that no other turn or claim runs at the same time.

        The session is "live" meanwhile, and "ready" after a kill or an error. A `claim` may be made inside.

        Args:
            force: Take over from a live holder.

        Raises:
            SessionBusy: Another turn, claim or recorded call is live.
        """
        if self._hold:
            raise InvalidValue("this object is in a turn already; use one object for one run at a time")
        async with self._calls.journal.turn(force=force):
            self._hold = await _last_mark(self.session)
            try:
                yield
            finally:
                self._hold = None

    @contextlib.asynccontextmanager
    async def claim(
        self, agent: Agent[Any], *, recover: bool = False, force: bool = False, **options: Any
    ) -> AsyncIterator[RunState[Any, Any]]:
        """Take the stored state, with the store's decisions applied, for an `async with` block to run.

        Args:
            agent: The agent that the run started with.
            recover: Resume even if an earlier claim ended without storing a result.
            force: As `recover`, and also take over from a live claim.
            **options: For `RunState.from_string`.

        Raises:
            NotPaused: There is no pause, or another claim has just used it.
            SessionBusy: Another claim is live.
            SessionPaused: An earlier claim stored no result, so its tools may have run.
            InvalidValue: An approval edited the arguments of a tool that `agent` does not record.
        """
        pause = await _require_pause(self.session)
        state = await _restore(agent, pause, options)
        async with self._held(force=force):
            if (await _require_pause(self.session)).position != pause.position:
                raise NotPaused(
                    f"the pause of session {self.session_id!r} has just been used by another claim"
                )
            if not (recover or force) and await _was_claimed(self.session, pause):
                raise SessionPaused(
                    f"an earlier claim on session {self.session_id!r} stored no result, so its tools may have "
                    "run; pass recover=True to resume all the same"
                )
            try:
                for item, found in await self._requests(state):
                    _apply(state, item, found)
            except ModelBehaviorError as error:
                if REDACTED not in pause.data["state"]:
                    raise
                await self._commit(self._discarding)
                raise NotPaused(
                    f"the pause of session {self.session_id!r} was dropped: a redaction changed the arguments "
                    "of a call in it, so the SDK cannot resume it; start a new turn"
                ) from error
            await self.session.append(Custom(_CLAIM))
            self._is_claimed, self._calls.paused = True, None
            self._calls.resumed = [each.call_id for each in state.get_interruptions()]
            try:
                yield state
            finally:
                self._is_claimed, self._calls.resumed = False, ()
            await self._check_hold()
            if not await _load_pause(self.session):
                await self._drop_requests()

    @contextlib.asynccontextmanager
    async def _held(self, *, force: bool = False) -> AsyncIterator[None]:
        """A turn, unless one is open. The block's errors are kept from it, as they leave nothing to go on with."""
        if self._is_claimed:
            raise SessionBusy(f"session {self.session_id!r} has a live claim by this object")
        stack = contextlib.AsyncExitStack()
        if not self._hold:
            await stack.enter_async_context(self.turn(force=force))
        try:
            yield
        finally:
            await stack.aclose()

    async def discard(self) -> bool:
        """Drop the stored pause and its requests for approval, and say whether there was one.

        Raises:
            SessionBusy: A live claim holds it.
        """
        if await self.session.status() == "idle" and not await _load_pause(self.session):
            return False
        if (mark := await _last_mark(self.session)) and not mark.framework:
            await self.session.abandon()
        async with self._held():
            return await self._commit(self._discarding)

    async def _discarding(self) -> Change[bool]:
        pause = await _load_pause(self.session)
        return await self._calls.unrequested(), _ending_pause() if pause else [], pause is not None

    async def unsettled(self) -> list[ToolEffect]:
        """The uses of recorded tools whose outcome nobody knows: running, cut off, or reported to the model."""
        found = [as_effect(each) for each in await self._calls.unknown()]
        return [*await self._calls.reported(), *found]

    async def settle(self, effect: ToolEffect, result: str = "", *, retry: bool = False) -> None:
        """Say what became of a use of a tool that was cut off.

        Args:
            effect: One of those that `unsettled` gives.
            result: It had its effect, and this is what the model is told.
            retry: It had no effect, so the tool may run again.

        Raises:
            NotPaused: That use is not unsettled.
            SessionBusy: A turn or a call is live in another object or process.
            InvalidValue: `effect` is not a `ToolEffect`.
        """
        if not isinstance(effect, ToolEffect):
            raise WrongType(f"effect must be one that unsettled() gave, not {brief(effect)}")
        await self._calls.reopen(effect.key)
        found = [each for each in await self._calls.open() if each.key == effect.key and not each.result]
        if not self._hold or not found or found[0].status != "unknown":
            await self.session.settle(effect.key, None if retry else result, retry=retry)
            return
        # The store refuses to settle a call of a live run, and it is this object that keeps it live.
        await self._calls.journal.finish(found[0], "[Not run.]" if retry else result)
        if retry:
            await self._calls.journal.collect([effect.key])

    async def _requests(self, state: RunState[Any, Any]) -> list[tuple[ToolApprovalItem, JournalCall]]:
        items = state.get_interruptions()
        wanted = [(_call_of(each), _is_editable(each)) for each in items]
        return [*zip(items, await self._calls.requests(wanted), strict=True)]

    async def _drop_requests(self, kept: list[str] | None = None) -> None:
        async def decide() -> Change[None]:
            return await self._calls.unrequested(kept or ()), [], None

        await self._commit(decide)

    async def _check_hold(self) -> None:
        if self._was_stored and not (await self.session.meta()).sequence:
            raise RunSuperseded(f"session {self.session_id!r} was deleted, so this run cannot go on")
        if self._hold and getattr(await _last_mark(self.session), "holder", None) != self._hold.holder:
            raise RunSuperseded(f"this run no longer holds session {self.session_id!r}, so it cannot go on")

    async def _commit(self, decide: Callable[[], Awaitable[Change[T]]]) -> T:
        """Make the change that `decide` gives, asking again if the log changed meanwhile."""
        while True:
            sequence = (await self.session.meta()).sequence
            calls, entries, value = await decide()
            with contextlib.suppress(SequenceConflict):
                if calls or entries:
                    await self._calls.collect(calls, entries, sequence)
                    self._was_stored = True
                return value


def _waits_for(calls: list[JournalCall]) -> str:
    """Why a session with a pause takes no prompt, and what to do."""
    statuses = {each.status for each in calls}
    if "unknown" in statuses:
        return "has a call whose outcome is unknown; settle it, and then claim() or discard() the pause"
    if "needs_approval" in statuses:
        return "waits for an approval; claim() or discard() it first"
    return "has a paused run that has yet to be resumed; claim() or discard() it first"


def _call_of(item: ToolApprovalItem) -> ToolCall:
    return tool_call(item.call_id or uuid.uuid4().hex, item.qualified_name or "tool", _arguments(item))


def _arguments(item: ToolApprovalItem) -> str | None:
    """What a person has to see to decide. A shell command or a patch is not under `arguments`."""
    if item.arguments is not None:
        return item.arguments
    raw = item.raw_item if isinstance(item.raw_item, dict) else item.raw_item.model_dump(mode="json")
    return json.dumps({key: raw[key] for key in ("action", "operation") if key in raw}, default=str)


def _is_editable(item: ToolApprovalItem) -> bool:
    """Only a recorded tool takes edits. They would get past an input guardrail, and their note breaks a schema."""
    for tool in item.agent.tools:
        if isinstance(tool, FunctionTool) and tool.qualified_name == item.qualified_name:
            is_plain = not (tool.tool_input_guardrails or tool.output_json_schema or tool._agent_instance)
            return is_plain and (hasattr(tool, RECORDED) or hasattr(item.agent, RECORDED))
    is_local_mcp = item.tool_origin is not None and item.tool_origin.type == "mcp"
    is_guarded = any(getattr(each, "tool_input_guardrails", None) for each in item.agent.mcp_servers)
    return is_local_mcp and not is_guarded and hasattr(item.agent, RECORDED)


def _apply(state: RunState[Any, Any], item: ToolApprovalItem, found: JournalCall) -> None:
    """Give the state the store's decision on a call. One that has started was approved before."""
    if was_redacted(found, _call_of(item)):
        if state._context:  # It holds a fingerprint of the arguments as they were, and refuses any others.
            state._context._tool_invocations.pop(found.call.id, None)
        text = INTERRUPTED if found.status in ("running", "unknown") else _NOT_RUN
        state.reject(item, rejection_message=found.result.text if found.result else text)
    elif found.status == "skipped" and found.result:
        state.reject(item, rejection_message=found.result.text)
    elif found.edited and not _is_editable(item):
        raise InvalidValue(
            f"the call {found.call.id!r} was approved with other arguments, so its tool has to be recorded()"
        )
    elif found.status in ("approved", "running", "unknown", "finished"):
        state.approve(item)


def _ending_pause() -> list[SessionEntry]:
    """The entries that end a pause. One that 0.1.0 stored came with an interrupt."""
    return [State(None, _PAUSE), Interrupt()]


async def _last_mark(session: Session) -> RunMark | None:
    marks = await session.entries(LoadOptions(entry_types=[RunMark], last_n_entries=1))
    return next((each for each in marks if isinstance(each, RunMark)), None)


async def _load_pause(session: Session) -> State | None:
    """The pause. A cancel ends it, a fork does not take it along, and a rewind does not bring back a used one."""
    for latest in await session.entries(LoadOptions(entry_types=[f"state:{_PAUSE}"], last_n_entries=1)):
        if isinstance(latest, State) and latest.data and latest.data["session"] == session.id:
            marks = await session.entries(LoadOptions(entry_types=[RunMark], after_position=latest.position))
            if any(
                isinstance(each, RunMark) and each.framework and each.event == "abandoned" for each in marks
            ):
                return None
            return latest if await session.load_state(key=_PAUSE) == latest.data else None
    return None


async def _require_pause(session: Session) -> State:
    """The pause, or `NotPaused`."""
    if (pause := await _load_pause(session)) is None:
        raise NotPaused(f"session {session.id!r} has no paused RunState: none was stored, or it was used")
    return pause


async def _restore(agent: Agent[Any], pause: State, options: dict[str, Any]) -> RunState[Any, Any]:
    """The SDK's state, which it refuses if the arguments of a finished call no longer fit their fingerprint."""
    try:
        return await RunState.from_string(agent, pause.data["state"], **options)
    except UserError as error:
        if REDACTED not in pause.data["state"] or "completed tool invocation" not in str(error):
            raise
        raise InvalidValue(
            f"the SDK cannot restore the pause of session {pause.data['session']!r}, as a redaction changed "
            "a finished call in it; discard() it and start a new turn"
        ) from error


async def _was_claimed(session: Session, pause: State) -> bool:
    """Whether anybody has been handed this pause to resume."""
    options = LoadOptions(entry_types=[f"custom:{_CLAIM}"], after_position=pause.position, last_n_entries=1)
    return bool(await session.entries(options))
