"""`AgentStateSession`: the SDK's session protocol, and pauses that are resumed once."""

import contextlib
import uuid
from collections.abc import AsyncIterator, Callable
from typing import Any, TypeVar, cast

from agents import Agent, RunState, SessionSettings, ToolApprovalItem, TResponseInputItem

from agentstate import (
    InvalidValue,
    NotPaused,
    Rewind,
    Run,
    SessionBusy,
    SessionEntry,
    SessionPaused,
    SessionStore,
    SummarizingCompactor,
)
from agentstate.formats import openai_responses
from agentstate.integrations.openai_agents import _effects, _pauses, _window
from agentstate.integrations.openai_agents._effects import ToolEffect

T = TypeVar("T")


class AgentStateSession:
    """For `Runner.run(..., session=)`. Use one object for one run at a time.

    `session` is the agentstate session underneath. With a `compactor`, the model gets the compacted view
    unless a limit is set.
    """

    def __init__(
        self,
        store: SessionStore,
        session_id: str,
        *,
        session_settings: SessionSettings | None = None,
        compactor: SummarizingCompactor | None = None,
    ) -> None:
        self.session = store.session(session_id)
        self.session_id = session_id
        self.session_settings = session_settings
        self._compactor = compactor
        self._claim: Run | None = None
        self._next_step()

    def _next_step(self) -> None:
        """The runner reads or writes between any two replies of the model, which tells their calls apart."""
        self._step = uuid.uuid4().hex

    async def get_items(self, limit: int | None = None) -> list[TResponseInputItem]:
        """The history, or its newest `limit` items with the calls and reasoning that those belong to."""
        self._next_step()
        if limit is None and self.session_settings:
            limit = self.session_settings.limit
        if limit is not None:
            messages = await _window.newest(self.session, limit) if limit > 0 else []
        elif self._compactor:
            messages = await self.session.context(self._compactor)
        else:
            messages = await self.session.messages()
        return cast(list[TResponseInputItem], openai_responses.encode(messages))

    async def add_items(self, items: list[TResponseInputItem]) -> None:
        """Store items as one batch, which uses up a pause. A new prompt during one raises `SessionPaused`."""
        if not (messages := openai_responses.decode(items)):
            return

        async def decide() -> tuple[list[SessionEntry], None]:
            await self._check_claim()
            entries: list[SessionEntry] = []
            if await _pauses.load(self.session):
                if not self._claim and any(message.role == "user" for message in messages):
                    raise SessionPaused(
                        f"session {self.session_id!r} waits for an approval; claim() or discard() it first"
                    )
                entries += _pauses.clearing()
            effects = await _effects.load(self.session)
            if (left := _effects.still_open(effects, messages)) != effects:
                entries.append(_effects.saving(left))
            # The items come last, so that popping them leaves the rest in force.
            return [*entries, *messages], None

        await _effects.commit(self.session, decide)
        self._next_step()

    async def pop_item(self) -> TResponseInputItem | None:
        """Rewind to before the newest item, and return it. It stays in the log."""

        async def decide() -> tuple[list[SessionEntry], Any]:
            for message in await self.session.messages(last=1):
                return [Rewind(message.position or 0)], next(
                    reversed(openai_responses.encode([message])), None
                )
            return [], None

        return cast(TResponseInputItem | None, await _effects.commit(self.session, decide))

    async def clear_session(self) -> None:
        """Rewind to the start. The items stay in the log; `store.delete` erases them."""
        if (await self.session.meta()).entry_count:
            await self.session.rewind(0)

    async def pause(self, state: RunState[Any, Any], **options: Any) -> None:
        """Store `result.to_state()` of a run that waits for approvals. `options` go to its `to_string`."""
        if not isinstance(state, RunState) or not state.get_interruptions():
            raise InvalidValue("pause takes result.to_state() of a run that has interruptions")
        entries = _pauses.saving(self.session, state.to_string(**options))
        await (self._claim.add(*entries) if self._claim else self.session.append(*entries))

    async def interruptions(self, agent: Agent[Any], **options: Any) -> list[ToolApprovalItem]:
        """The calls that the stored pause waits on, without claiming it. `options` go to `from_string`."""
        if (pause := await _pauses.load(self.session)) is None:
            return []
        return (await RunState.from_string(agent, pause.data["state"], **options)).get_interruptions()

    @contextlib.asynccontextmanager
    async def claim(
        self, agent: Agent[Any], *, recover: bool = False, force: bool = False, **options: Any
    ) -> AsyncIterator[RunState[Any, Any]]:
        """The stored state, for the block to decide on and run with this session. `options` go to `from_string`.

        Raises `NotPaused` if there is none, and `SessionBusy` while another claim is live, unless `force`
        takes over. If an earlier claim ended without storing a result, its tools may have run: that raises
        `SessionPaused`, unless `recover` or `force` is given.
        """
        pause = await _pauses.require(self.session)
        state = await RunState.from_string(agent, pause.data["state"], **options)
        # A run is the lock: it has one holder, and knows when that has died.
        # The block's errors are kept from it, since they would leave it paused with nothing to resume.
        lock = contextlib.AsyncExitStack()
        try:
            run = await lock.enter_async_context(self.session.run())
        except (SessionBusy, SessionPaused):
            run = await lock.enter_async_context(self.session.resume(force=force))
        try:
            if (await _pauses.require(self.session)).position != pause.position:
                raise NotPaused(
                    f"the pause of session {self.session_id!r} has just been used by another claim"
                )
            if not (recover or force) and await _pauses.was_claimed(self.session, pause):
                raise SessionPaused(
                    f"an earlier claim on session {self.session_id!r} stored no result, so its tools may have "
                    "run; pass recover=True to resume all the same"
                )
            await run.add(_pauses.claiming())
            self._claim = run
            self._next_step()
            yield state
        finally:
            if self._claim is run:
                self._claim = None
            await lock.aclose()

    async def discard(self) -> bool:
        """Drop the stored pause, and say whether there was one. Raises `SessionBusy` while it is claimed."""

        async def decide() -> tuple[list[SessionEntry], bool]:
            await self.session.abandon()
            return (_pauses.clearing(), True) if await _pauses.load(self.session) else ([], False)

        return await _effects.commit(self.session, decide)

    async def unsettled(self) -> list[ToolEffect]:
        """The uses of recorded tools that have started and have no outcome: running now, or cut off."""
        return [effect for effect in await _effects.load(self.session) if not effect.finished]

    async def settle(self, effect: ToolEffect, result: str = "", *, retry: bool = False) -> None:
        """Say that a cut-off use had its effect and gave `result`, or with `retry` that it had none."""

        def change(effects: list[ToolEffect]) -> None:
            found = next((each for each in effects if each.key == effect.key and not each.finished), None)
            if found is None:
                raise NotPaused(f"session {self.session_id!r} has no unsettled tool use {effect.key!r}")
            found.finished, found.output = True, result
            if retry:
                effects.remove(found)

        await self._change_effects(change)

    async def _change_effects(self, change: Callable[[list[ToolEffect]], T], *, starts: bool = False) -> T:
        async def decide() -> tuple[list[SessionEntry], T]:
            if starts:
                await self._check_claim()
            effects = await _effects.load(self.session)
            value = change(effects)
            return [_effects.saving(effects)], value

        return await _effects.commit(self.session, decide)

    async def _check_claim(self) -> None:
        if self._claim:
            await self._claim.open_calls()  # Raises `RunSuperseded` if the claim was taken over.
