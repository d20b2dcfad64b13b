"""A support service under chaos: three workers that are killed, and people who do anything at any time.

    python -m tests.runs.chaos LOCATION --turns 10000 --kills 500 --seed 1

LOCATION is a new store, or `jsonl`, `sqlite` or `postgres` for a throwaway one. The model is scripted. The seed
fixes each actor's dice, but not how the processes interleave, so a fault is printed with its session's log.
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import logging
import os
import random
import re
import signal
import sys
import tempfile
import time
import traceback
from collections import Counter, defaultdict
from functools import partial
from pathlib import Path

import anyio

from agentstate import (
    Message,
    NotPaused,
    RunCancelled,
    RunMark,
    RunPaused,
    SequenceConflict,
    SessionBusy,
    Text,
    ToolCall,
    connect,
)
from agentstate.context.turns import INTERRUPTED
from tests.context.validators import check_all
from tests.forks import PROCESSES

WORKERS = 3
TURNS_IN_SESSION = 6
PATIENCE = 30  # Seconds with no event, after which a session counts as stuck.
ASKED = 100  # The amount in each of the model's calls.
TAG = re.compile(r"<(?:message|task) [\w.-]+>")


class ProviderError(Exception):
    pass


class World:
    """What really happened, in a file outside the store. Each record is one write, which no kill can tear."""

    def __init__(self, path):
        self.path, self._read = path, 0
        self.effects, self.given, self.faults = defaultdict(list), {}, []
        self.has_subagent = False

    def record(self, kind, **fields):
        file = os.open(self.path, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        # The leading newline ends a record that a kill cut at a page boundary, which then never happened.
        os.write(file, f"\n{json.dumps({'kind': kind, **fields})}\n".encode())
        os.close(file)

    def catch_up(self):
        with open(self.path, "a+b") as file:
            file.seek(self._read)
            lines = file.read().rpartition(b"\n")[0]
        self._read += len(lines)
        for record in (json.loads(line) for line in lines.splitlines() if line.endswith(b"}")):
            if record["kind"] == "effect":
                self.effects[record["order"]].append(record)
            elif record["kind"] == "request":
                self.given[record["reply"]] = record["tags"]
                self.has_subagent |= any(tag.startswith("<task") for tag in record["tags"])
            else:
                self.faults.append((record["session"], record["text"]))


def receipt(order, amount):
    return f"receipt for {order} of {amount}"


# The workers


class Agent(logging.Handler):
    """A worker's loop, model and tools. Whatever the worker logs, but for the model's errors, is a fault."""

    def __init__(self, world, seed, number, busy):
        super().__init__(logging.WARNING)
        self.world, self.number, self.busy = world, number, busy
        self.dice = random.Random(f"{seed} worker {number}")
        self.names = (f"{number}-{n}" for n in itertools.count())

    def emit(self, record):
        error = record.exc_info and record.exc_info[1]
        if isinstance(error, ExceptionGroup):  # From a subagent, beside calls that may have paused.
            error = error.split((ProviderError, RunPaused, RunCancelled))[1] or ProviderError()
        if not isinstance(error, ProviderError) and "has failed" not in record.msg:
            self.world.record("fault", session=None, text=self.format(record))

    async def serve(self, run):
        self.busy.value += 1
        try:
            await self.loop(run)
        finally:
            self.busy.value -= 1

    async def loop(self, run, depth=0):
        while not run.answered:
            calls = await run.open_calls()
            if len(calls) > 1 and self.dice.random() < 0.7:
                async with anyio.create_task_group() as group:
                    for call in calls:
                        group.start_soon(self.call, run, call, depth)
            else:
                for call in calls:
                    await self.call(run, call, depth)
            await run.add(await self.model(run, await run.context(), depth))

    async def model(self, run, context, depth):
        dice, name = self.dice, next(self.names)
        try:
            check_all(context)
        except AssertionError as error:
            self.world.record("fault", session=run.session.id, text=f"invalid request: {error}")
        tags = [tag for each in context if each.role == "user" for tag in TAG.findall(each.text)]
        self.world.record("request", reply=name, tags=tags)
        pieces = ["Reply ", f"{name} ", *dice.choices(["so ", "é ", "well\n"], k=dice.randrange(3)), "end."]
        fails_at = dice.randrange(len(pieces)) if dice.random() < 0.06 else None
        for at, piece in enumerate(pieces if dice.random() < 0.8 else ()):
            await anyio.sleep(dice.choice([0, 0, 0, 0.005, 0.05]))
            if at == fails_at:
                raise ProviderError
            await run.stream_text(piece)
        calls = []
        if dice.random() < (0.1 if context[-1].tool_results else 0.8 if depth else 0.45):
            weights = {"charge": 4, "refund": 4, "ask": 2, "delegate": 2 if depth < 2 else 0}
            for at, tool in enumerate(
                dice.choices([*weights], weights.values(), k=dice.choice([1, 1, 2, 3]))
            ):
                # Models use the same ids again in later replies.
                calls.append(ToolCall(f"c{at}", tool, {"order": f"{name}.{at}", "amount": ASKED}))
        return Message.assistant(Text("".join(pieces)), *calls)

    async def call(self, run, call, depth):
        if call.name == "ask":
            await run.defer(call, timeout=self.dice.choice([None, 0.05, 0.3]))
        elif call.name == "refund":
            timeout = self.dice.choice([None, None, None, 0.2])
            await run.call_tool(call, self.refund, needs_approval=True, approval_timeout=timeout)
        elif call.name == "charge":
            await run.call_tool(call, self.charge)
        else:
            await run.call_tool(call, partial(self.delegate, run, call, depth))

    def effect(self, order, amount, key):
        self.world.record("effect", order=order, amount=amount, key=key, worker=self.number)
        return receipt(order, amount)

    def refund(self, order, amount, idempotency_key):
        time.sleep(self.dice.random() * 0.02)
        result = self.effect(order, amount, idempotency_key)
        time.sleep(self.dice.random() * 0.04)
        return result

    async def charge(self, order, amount, idempotency_key):
        await anyio.sleep(self.dice.random() * 0.03)
        result = self.effect(order, amount, idempotency_key)
        await anyio.sleep(self.dice.random() * 0.06)
        return result

    async def delegate(self, run, call, depth, order, amount, idempotency_key):
        child, prompt = await run.child(call), f"<task {order}>"
        while True:
            try:
                async with child.turn(prompt) as inner:
                    await self.loop(inner, depth + 1)
                return await self.charge(order, amount, idempotency_key)
            except ProviderError:
                if self.dice.random() < 0.5:
                    raise
                prompt = None


def work(location, path, seed, number, busy):
    async def until_terminated():
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, asyncio.current_task().cancel)
        async with connect(location) as store:
            with contextlib.suppress(asyncio.CancelledError):
                await store.work(agent.serve, 16, max_attempts=3, backoff=0.02)

    agent = Agent(World(path), seed, number, busy)
    logging.getLogger("agentstate").addHandler(agent)
    asyncio.run(until_terminated())


class Worker:
    def __init__(self, location, path, seed, number):
        self.number, self.busy = number, PROCESSES.RawValue("i", 0)
        self.process = PROCESSES.Process(target=work, args=(location, path, seed, number, self.busy))
        self.process.start()

    async def stop(self, how):
        os.kill(self.process.pid, how)
        with anyio.fail_after(PATIENCE):
            while self.process.exitcode is None:
                await anyio.sleep(0.005)
        return self.process.exitcode


# The people, and the killer


class Chaos:
    """One test. It keeps its own record of all that the store acknowledged, for `Audit`."""

    def __init__(self, location, folder, turns, kills, seed):
        self.location, self.turns, self.kills, self.seed = location, turns, kills, seed
        self.store, self.world = connect(location), World(Path(folder) / "world")
        self.counts, self.faults, self.numbers = Counter(), self.world.faults, itertools.count()
        self.sent = defaultdict(dict)  # By session and tag, when the sending began.
        self.cancels = {}  # By reason, when the cancel returned.
        self.decisions = defaultdict(list)  # By order.
        self.events = {}  # By session, what the reader that kept reconnecting got.
        self.workers, self.killed = [], set()

    def dice(self, name):
        return random.Random(f"{self.seed} {name}")

    def new_worker(self, number):
        return Worker(self.location, self.world.path, self.seed, number)

    async def run(self, customers):
        async with self.store:
            try:
                self.workers += map(self.new_worker, range(WORKERS))
                async with anyio.create_task_group() as staff:
                    staff.start_soon(self.killer)
                    staff.start_soon(self.clerk)
                    async with anyio.create_task_group() as group:
                        for number in range(customers):
                            group.start_soon(self.customer, number)
                    staff.cancel_scope.cancel()
                with anyio.move_on_after(5):  # A subagent may still be hearing of its parent's cancel.
                    while await self.store.runs():
                        await anyio.sleep(0.1)
                self.faults += [
                    (None, f"worker {each.number} ended by itself, with {each.process.exitcode}")
                    for each in self.workers
                    if each.process.exitcode is not None
                ]
            finally:
                for worker in self.workers:
                    worker.process.kill()
                    worker.process.join()
            await Audit(self).run()

    async def killer(self):
        """Signals are spread over the turns, and each goes to a worker that is in a run."""
        dice = self.dice("killer")
        signals = [signal.SIGKILL] * self.kills + [signal.SIGTERM] * (self.kills // 4)
        dice.shuffle(signals)
        moments = sorted(dice.randrange(self.turns) for _ in signals)
        for number, (how, turn) in enumerate(zip(signals, moments, strict=True), WORKERS):
            await anyio.sleep(dice.random() * 0.05)
            while self.counts["turns"] < turn or not (victim := dice.choice(self.workers)).busy.value:
                await anyio.sleep(0.01)
            with anyio.CancelScope(shield=True):
                code = await victim.stop(how)
                self.workers[self.workers.index(victim)] = self.new_worker(number)
            if code == -signal.SIGKILL == -how:
                self.killed.add(victim.number)
                self.counts["kills"] += 1
            elif code == 0:
                self.counts["shutdowns"] += 1
            else:
                raise AssertionError(f"worker {victim.number} ended with {code} after {how!r}")

    def goes_on(self):
        """A short test goes on, within reason, until the dice have brought each of the rarer acts."""
        acts = ("cancels", "interrupts", "repeated_sends", "edits", "answers")
        has_all = self.world.effects and self.world.has_subagent and all(self.counts[name] for name in acts)
        return self.counts["turns"] < self.turns * (1 if has_all else 8) or self.counts["kills"] < self.kills

    async def customer(self, number):
        dice = self.dice(f"customer {number}")
        for id in (f"s{number}-{n}" for n in itertools.count()):
            if not self.goes_on():
                return
            session, events, heard = self.store.session(id), [], asyncio.Event()
            async with anyio.create_task_group() as group:
                group.start_soon(self.reader, session, events, heard)
                try:
                    for _ in range(TURNS_IN_SESSION):
                        if self.goes_on():
                            await self.turn(session, dice, events, heard)
                    self.events[id] = events
                except TimeoutError:
                    self.faults.append((id, f"stuck as {await session.status()}, last event {events[-1:]}"))
                    self.turns = self.kills = 0
                group.cancel_scope.cancel()

    async def turn(self, session, dice, events, heard):
        """From a message to an idle session, until it is idle again and the reader has heard so."""
        self.counts["turns"] += 1
        await self.send(session, dice)
        while dice.random() < 0.35:
            # By events and not by time, so that it falls on every stage of a run however slow the machine is.
            moment = len(events) + dice.randrange(8)
            heard.clear()
            with anyio.move_on_after(2):
                while len(events) < moment and not heard.is_set():
                    await anyio.sleep(0.01)
            await dice.choice([self.send, self.send, self.append, self.cancel])(session, dice)
        seen, seen_at = 0, time.monotonic()
        while True:
            heard.clear()
            if len(events) > seen:
                seen, seen_at = len(events), time.monotonic()
            elif time.monotonic() - seen_at > PATIENCE:
                raise TimeoutError
            kind = events and events[-1].kind
            if kind == "finished":
                is_idle = await session.status() == "idle"
                if is_idle and events[-1].entry.position == (await session.meta()).entry_count - 1:
                    return
            elif kind == "failed":
                retried = await session.retry()
                self.counts["retries"] += retried
            elif kind:
                await self.decide_all(await self.waiting_calls(session), dice)
            with anyio.move_on_after(1):
                await heard.wait()

    async def waiting_calls(self, session):
        state, calls = await session.paused(history=0), []
        for call in state.pending_tool_calls if state else ():
            if call.status == "delegated":
                calls += await self.waiting_calls(
                    self.store.session(f"{session.id}.{call.idempotency_key[:16]}")
                )
            elif call.waits_for_person:
                calls.append(call)
        return calls

    def new_message(self, session):
        tag = f"<message {next(self.numbers)}>"
        self.sent[session.id][tag] = time.monotonic()
        self.counts["messages"] += 1
        return tag

    async def send(self, session, dice):
        tag, interrupt, repeats = self.new_message(session), dice.random() < 0.25, dice.random() < 0.15
        send = partial(session.send, tag, interrupt=interrupt, idempotency_key=tag if repeats else None)
        await asyncio.gather(*(send() for _ in range(1 + repeats)))
        if repeats:
            await anyio.sleep(dice.random() * 0.2)
            await send()
        self.counts.update(interrupts=interrupt, repeated_sends=repeats)

    async def append(self, session, dice):
        """The sequence makes sure that a run is open, since an append to an idle session asks for no answer."""
        sequence = (await session.meta()).sequence
        if await session.status() != "idle":
            tag = self.new_message(session)
            try:
                await session.append(Message.user(tag), expected_sequence=sequence)
                self.counts["appends"] += 1
            except SequenceConflict:
                await session.send(tag)

    async def cancel(self, session, dice):
        reason = f"stop {next(self.numbers)}"
        if await session.cancel(reason):
            self.cancels[reason] = time.monotonic()
            self.counts["cancels"] += 1

    async def reader(self, session, events, heard):
        dice = self.dice(f"reader {session.id}")
        while True:
            with anyio.move_on_after(dice.random() * 10):
                async with contextlib.aclosing(session.events(events[-1].cursor if events else None)) as new:
                    async for event in new:
                        events.append(event)
                        if event.kind in ("finished", "waiting", "failed"):
                            heard.set()
                        if dice.random() < 0.05:
                            break
            self.counts["reconnects"] += 1

    async def clerk(self):
        """Decides from the store's list, racing the customers and live runs. Only customers settle."""
        dice = self.dice("clerk")
        while True:
            began = time.monotonic()
            await self.decide_all([c for c in await self.store.pending() if c.status != "unknown"], dice)
            await anyio.sleep(0.2 + 5 * (time.monotonic() - began))

    async def decide_all(self, calls, dice):
        """Some calls get two decisions at once, and some none for now."""
        self.world.catch_up()
        async with anyio.create_task_group() as group:
            for call in calls:
                for _ in range(1 if call.status == "unknown" else dice.choice([0, 1, 1, 1, 1, 1, 2, 2])):
                    group.start_soon(self.decide, call, dice)

    async def decide(self, call, dice):
        session, order, value = self.store.session(call.session_id), call.arguments["order"], None
        kind = dice.choice(["approvals", "edits", "edits", "rejections"])
        with contextlib.suppress(NotPaused, SessionBusy), anyio.CancelScope(shield=True):
            if call.status == "unknown":
                kind, effects = "unknown_outcomes", self.world.effects.get(order)
                value = receipt(order, effects[0]["amount"]) if effects else None
                await session.settle(call, value, retry=not effects)
            elif call.status == "needs_answer":
                kind, value = "answers", f"answer {next(self.numbers)}"
                await session.answer(call, value)
            elif kind == "rejections":
                await session.reject(call, "no")
            else:
                value = dice.randrange(1, ASKED) if kind == "edits" else ASKED
                edit = {"order": order, "amount": value} if kind == "edits" else None
                await session.approve(call, arguments=edit, by="clerk")
            self.decisions[order].append((kind, value))
            self.counts[kind] += 1


# The checks


class Audit:
    """Holds the store against what the people were told and what the world recorded."""

    def __init__(self, chaos):
        self.chaos, self.store, self.world, self.counts = chaos, chaos.store, chaos.world, chaos.counts
        self.id, self.orders = None, set()

    def require(self, holds, fault):
        if not holds:
            self.chaos.faults.append((self.id, fault))

    async def run(self):
        self.world.catch_up()
        metas = await self.store.list()
        for meta in metas:
            self.id, session = meta.id, self.store.session(meta.id)
            history, entries = await session.messages(), await session.entries()
            marks = [each for each in entries if isinstance(each, RunMark)]
            self.require((status := await session.status()) == "idle", f"it ended as {status}")
            self.check_messages(history, marks, is_subagent=bool(meta.parent_id))
            self.check_calls(history)
            if meta.id in self.chaos.events:
                await self.check_events(session, history, self.chaos.events[meta.id])
            self.counts["subagents"] += bool(meta.parent_id)
            self.counts["takeovers"] += sum(
                bool(before.holder) and mark.event == "resumed" for before, mark in itertools.pairwise(marks)
            )
        self.id, effects = None, [each for same in self.world.effects.values() for each in same]
        self.counts.update(effects=len(effects), requests=len(self.world.given))
        self.require(not (lost := self.chaos.sent.keys() - {m.id for m in metas}), f"lost sessions: {lost}")
        self.require(not (lost := self.world.effects.keys() - self.orders), f"effects of no call: {lost}")
        self.require(len({each["key"] for each in effects}) == len(effects), "a key had two effects")
        self.require(not (left := await self.store.runs()), f"runs are left: {left}")
        self.require(not (left := await self.store.pending()), f"calls are left: {left}")

    def check_messages(self, history, marks, is_subagent):
        users, sent = [each for each in history if each.role == "user"], self.chaos.sent.get(self.id, {})
        stored = Counter(each.text for each in users)
        if is_subagent:
            self.require(len(users) <= 1, f"a subagent was given its task again: {stored}")
        else:
            self.require(not (lost := sent.keys() - stored), f"lost messages: {lost}")
            self.require(not (extra := stored - Counter([*sent])), f"repeated messages: {extra}")
        replies = [each for each in history if each.role == "assistant" and each.stop_reason != "interrupted"]
        for message in users:
            tag = message.text
            end = next((m for m in marks if m.position > message.position and not m.is_open), None)
            after = [each for each in replies if end and message.position < each.position < end.position]
            for reply in after:
                given = self.world.given.get(reply.text.split()[1], ())
                self.require(tag in given, f"{tag} stands before a reply that was made without it")
            if end and end.event == "abandoned":
                was_meant = is_subagent or self.chaos.cancels.get(end.reason, 0) > sent.get(tag, 0)
                self.require(after or was_meant, f"{tag} was dropped by a cancel that came before it")
            else:
                self.require(after and not after[-1].tool_calls, f"{tag} was not answered or cancelled")

    def check_calls(self, history):
        waiting = {}
        for message in history:
            self.require(
                message.tool_results or not waiting, f"no results before position {message.position}"
            )
            for result in message.tool_results:
                self.require(call := waiting.pop(result.call_id, None), f"a result of no call: {result}")
                if call:
                    self.check_call(call, result.text)
            waiting.update((call.id, call) for call in message.tool_calls)
        self.require(not waiting, f"calls have no result: {waiting}")

    def check_call(self, call, result):
        order = call.arguments["order"]
        effects, decisions = self.world.effects.get(order, []), self.chaos.decisions.get(order, [])
        kinds = {kind for kind, _ in decisions}
        about = f"{call.name} {order}, result {result!r}, effects {effects}, decisions {decisions}"
        self.orders.add(order)
        self.counts["timeouts"] += "time ran out" in result or "in time" in result
        self.require(len(effects) <= 1, f"an effect was repeated: {about}")
        self.require(effects or "receipt" not in result, f"a receipt with no effect: {about}")
        answers = [value for kind, value in decisions if kind == "answers"]
        self.require(answers == [result] * result.startswith("answer"), f"an answer went astray: {about}")
        amounts = {value for kind, value in decisions if kind in ("approvals", "edits")}
        self.require(len(amounts) <= 1, f"approved in two forms: {about}")
        self.require(("rejections" in kinds) == ("Rejected" in result), f"a rejection went astray: {about}")
        is_tool_error = re.match(r"\w+(Error|Group|Busy|Paused|Superseded|Value|Conflict)\b", result)
        self.require(not is_tool_error or "ProviderError" in result, f"a tool raised: {about}")
        for effect in effects:
            amount, was_killed = effect["amount"], effect["worker"] in self.chaos.killed
            allowed = amounts if call.name == "refund" else {ASKED}
            self.require(amount in allowed and "rejections" not in kinds, f"not as approved: {about}")
            self.require(amount == ASKED or f'"amount":{amount}' in result, f"the edit is untold: {about}")
            has_receipt = result.endswith(receipt(order, amount))
            self.require(has_receipt or result.endswith(INTERRUPTED), f"the result hides an effect: {about}")
            was_settled = ("unknown_outcomes", receipt(order, amount)) in decisions
            self.require(was_killed or (has_receipt and not was_settled), f"unknown with no kill: {about}")

    async def check_events(self, session, history, pieced):
        whole = []
        with anyio.move_on_after(PATIENCE):
            async with contextlib.aclosing(session.events()) as events:
                async for event in events if pieced else ():
                    whole.append(event)
                    if event.kind == "finished" and event.entry.position >= pieced[-1].entry.position:
                        break
        differs = [pair for pair in itertools.zip_longest(pieced, whole) if pair[0] != pair[1]]
        self.require(not differs, f"the reader that reconnected got other events: {differs[:1]}")
        text = ""
        for event in whole:
            if event.kind == "message" and event.entry.role == "assistant":
                self.require(text == event.text, f"text events gave {text!r} for {event.text!r}")
                text = ""
            elif event.kind in ("text", "restart"):
                text = text + event.text if event.kind == "text" else ""
            self.require(event.kind != "finished" or not text, f"streamed text was not kept: {text!r}")
        told = Counter((each.entry.role, each.text) for each in whole if each.kind == "message")
        stored = Counter((each.role, each.text) for each in history)
        self.require(told == stored, f"message events: too many {told - stored}, too few {stored - told}")
        self.counts["events"] += len(whole)


async def report(location, faults, logs=12):
    """The faults, and the logs of the first few sessions that have one."""
    lines = [f"{id or 'store'}: {fault}" for id, fault in faults]
    async with connect(location) as store:
        # A subagent's id is its parent's, a dot and more.
        ids = dict.fromkeys(each for id, _ in faults if id for each in (id.split(".")[0], id))
        for id in [*ids][:logs]:
            lines += [f"\nThe log of {id}:", *map(_line, await store.session(id).entries())]
    return "\n".join(lines)


def _line(entry):
    names = ("role", "event", "index", "holder", "reason", "interrupt", "stop_reason", "text", "tool_calls")
    fields = [getattr(entry, name, None) for name in names]
    fields.append(getattr(message := getattr(entry, "message", None), "text", message))
    return f"{entry.position:4} {entry.timestamp:%M:%S.%f} {type(entry).__name__} {[*filter(None, fields)]}"


def run(location, folder, *, turns, kills, seed, customers=24):
    """The counts, and a report of the faults, which is empty if there were none."""
    chaos, began = Chaos(location, folder, turns, kills, seed), time.monotonic()
    try:
        asyncio.run(chaos.run(customers))
    except Exception:
        chaos.faults.append((None, traceback.format_exc()))
    chaos.counts.update(faults=len(chaos.faults), seconds=round(time.monotonic() - began))
    return chaos.counts, asyncio.run(report(location, chaos.faults))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("location")
    for name, default in {"turns": 1000, "kills": 50, "seed": 1, "customers": 24}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = vars(parser.parse_args())
    with contextlib.ExitStack() as stack:
        folder, location = stack.enter_context(tempfile.TemporaryDirectory()), options.pop("location")
        if location == "postgres":
            from tests.postgres_server import running_server  # Here, or each worker would import pytest.

            location = stack.enter_context(running_server("fsync=off")).url
        location = {"jsonl": f"{folder}/sessions", "sqlite": f"{folder}/agents.db"}.get(location, location)
        counts, faults = run(location, folder, **options)
    print(faults, ", ".join(f"{name.replace('_', ' ')} {n}" for name, n in sorted(counts.items())), sep="\n")
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main())
