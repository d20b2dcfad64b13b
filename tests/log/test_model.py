"""Every backend against a plain model. A backend joins through the `location` fixture."""

import copy
import itertools
import os
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test
from msgspec.structs import replace

from agentstate import (
    Custom,
    InvalidValue,
    LoadOptions,
    Message,
    Rewind,
    SequenceConflict,
    SessionMeta,
    SessionNotFound,
    State,
    SyncSessionStore,
    connect,
)

LONG = os.environ.get("AGENTSTATE_LONG_TESTS") == "1"
ids = st.sampled_from(["a", "A", "../é"])
keys = st.sampled_from(["default", "plan"])
texts = st.sampled_from(["", "hi", "\0\u2028\n", "\ud800"]) | st.just(70_000).map(lambda size: "x" * size)
times = st.integers(0, 3).map(lambda days: datetime(2026, 1, 1, tzinfo=UTC) + timedelta(days))
small = st.integers(0, 6)
batches = st.lists(
    st.builds(Message.user, texts, timestamp=times)
    | st.builds(State, small, keys, timestamp=times)
    | st.builds(Custom, st.just("note"), texts, timestamp=times),
    max_size=4,
)
options = st.builds(
    LoadOptions,
    entry_types=st.none() | st.lists(st.sampled_from(["message", "state", "state:plan", "custom", "rewind"])),
    after_timestamp=st.none() | times,
    after_position=st.none() | small,
    before_position=st.none() | small,
    last_n_entries=st.none() | small,
)


@dataclass
class Log:
    sequence: int = 0
    entries: list = field(default_factory=list)
    keys: set = field(default_factory=set)
    title: str = ""
    owner: str | None = None

    def live(self):
        branches = [[]]  # The branch as it was at each length of the log.
        for entry in self.entries:
            branches.append(branches[entry.to] if isinstance(entry, Rewind) else [*branches[-1], entry])
        return branches[-1]

    def select(self, wanted):
        found = [
            (at, entry)
            for at, entry in enumerate(self.entries)
            if (wanted.after_position is None or at > wanted.after_position)
            and (wanted.before_position is None or at < wanted.before_position)
            and (wanted.after_timestamp is None or entry.timestamp > wanted.after_timestamp)
            and (wanted.entry_types is None or names(entry) & set(wanted.entry_types))
        ]
        return found[::-1][: wanted.last_n_entries][::-1]


def names(entry):
    return {entry.entry_type, f"{entry.entry_type}:{getattr(entry, 'key', '')}"}


class Machine(RuleBasedStateMachine):
    """Each run has its own prefix for ids, so that all runs can share one store."""

    def __init__(self, open_store, prefix):
        super().__init__()
        self.open, self.prefix, self.store = open_store, prefix, SyncSessionStore(open_store())
        self.logs, self.floors = {}, {}

    def teardown(self):
        for id in self.logs:
            self.store.delete(self.prefix + id)
        self.store.close()

    def session(self, id):
        return self.store.session(self.prefix + id)

    def log(self, id):
        return self.logs.get(id, Log())

    def written(self, id):
        log = self.logs.setdefault(id, Log(self.floors.get(id, 0)))
        log.sequence += 1
        return log

    @rule(id=ids, batch=batches, off=st.sampled_from([None, 0, 0, -1, 1]), key=st.none() | keys)
    def append(self, id, batch, off, key):
        before = self.log(id)
        expected = None if off is None else abs(before.sequence + off)
        arguments = self.prefix + id, batch, expected, key
        if key in before.keys:
            assert self.store.append(*arguments).sequence == before.sequence
        elif off:
            with pytest.raises(SequenceConflict):
                self.store.append(*arguments)
        else:
            log = self.written(id)
            log.entries += batch
            log.keys |= {key} - {None}
            assert self.store.append(*arguments).sequence == log.sequence

    @rule(id=ids, batch=batches, title=texts, stale=st.booleans())
    def save(self, id, batch, title, stale):
        meta = SessionMeta("", title, sequence=self.log(id).sequence)
        if stale and (id in self.logs or id in self.floors):
            with pytest.raises(SequenceConflict):
                self.store.save(self.prefix + id, replace(meta, sequence=meta.sequence + 1), batch)
        else:
            self.store.save(self.prefix + id, meta, batch)
            log = self.written(id)
            log.entries, log.title, log.owner = [*batch], title, None

    @rule(id=ids, title=texts, owner=st.none() | keys)
    def update(self, id, title, owner):
        self.session(id).update(title=title, owner=owner)
        log = self.written(id)
        log.title, log.owner = title, owner

    @rule(id=ids)
    def delete(self, id):
        assert self.store.delete(self.prefix + id) == (id in self.logs)
        if id in self.logs:
            self.floors[id] = self.logs.pop(id).sequence

    @rule(id=ids, wanted=options)
    def load(self, id, wanted):
        expected = self.log(id).select(wanted)
        assert [(each.position, each) for each in self.session(id).iterate(wanted)] == expected
        if id in self.logs:
            assert [
                (each.position, each) for each in self.store.load(self.prefix + id, wanted)[1]
            ] == expected
        else:
            with pytest.raises(SessionNotFound):
                self.store.load(self.prefix + id, wanted)

    @rule(owner=st.none() | keys, offset=st.integers(0, 2), limit=st.none() | small)
    def list(self, owner, offset, limit):
        metas = self.store.list(owner=owner)
        assert {meta.id for meta in metas} == {
            self.prefix + id for id, log in self.logs.items() if owner in (None, log.owner)
        }
        assert metas == sorted(metas, key=lambda meta: (meta.updated_at, meta.id), reverse=True)
        assert self.store.list(owner=owner, offset=offset, limit=limit) == metas[offset:][:limit]

    @rule(id=ids, to=small)
    def rewind(self, id, to):
        if to > len(self.log(id).entries):
            with pytest.raises(InvalidValue):
                self.session(id).rewind(to)
        else:
            meta = self.session(id).rewind(to)
            (entry,) = self.session(id).entries(LoadOptions(after_position=meta.entry_count - 2))
            self.written(id).entries.append(Rewind(to, timestamp=entry.timestamp))

    @rule(id=ids, new=ids, at=small)
    def fork(self, id, new, at):
        parent = copy.deepcopy(self.log(id))
        at = min(at, len(parent.entries))
        if id not in self.logs or new in self.logs:
            with pytest.raises(SequenceConflict if id in self.logs else SessionNotFound):
                self.session(id).fork(at, id=self.prefix + new)
        else:
            self.session(id).fork(at, id=self.prefix + new)
            log = self.written(new)
            log.entries, log.title, log.owner = parent.entries[:at], parent.title, parent.owner

    @rule(id=ids, key=keys, last=small)
    def views(self, id, key, last):
        live = self.log(id).live()[::-1]
        states = (each.data for each in live if isinstance(each, State) and each.key == key)
        assert self.session(id).load_state(key=key) == next(states, None)
        assert (
            self.session(id).messages(last)
            == [each for each in live if isinstance(each, Message)][:last][::-1]
        )

    @rule()
    def reopen(self):
        self.store.close()
        self.store = SyncSessionStore(self.open())

    @invariant()
    def holds_what_the_model_does(self):
        for id, log in self.logs.items():
            meta, entries = self.store.load(self.prefix + id)
            assert (meta.sequence, meta.title, meta.owner) == (log.sequence, log.title, log.owner)
            assert (meta.entry_count, entries) == (len(log.entries), log.entries)


def drive(open_store):
    runs = itertools.count()
    run_state_machine_as_test(
        lambda: Machine(open_store, f"{next(runs)}-"),
        settings=settings(max_examples=200 if LONG else 8, stateful_step_count=40),
    )


def test_a_durable_store_follows_the_model(any_location):
    drive(lambda: connect(any_location, fsync=False))


def test_the_memory_store_follows_the_model():
    store = connect("memory://")
    drive(lambda: store)
