"""`LoadOptions` against a plain model, and the filters and paging of `list`."""

import random
from datetime import UTC, datetime, timedelta, timezone
from typing import Any

import pytest

from agentstate import Custom, Label, LoadOptions, Message, SessionEntry, SessionMeta, SessionStore, State
from agentstate.testing.base import ContractPart, said

_LENGTH = 400
_NAMES = ["message", "label", "state", "state:a", "state:a:b", "state:", "custom", "custom:a", "absent"]


def _minute(number: int, zone: int = 0) -> datetime:
    moment = datetime(2020, 1, 1, tzinfo=UTC) + timedelta(minutes=number)
    return moment.astimezone(timezone(timedelta(hours=zone)))


def _random_entry(rng: random.Random, index: int) -> tuple[SessionEntry, set[str]]:
    """An entry, and the names that select it. Clocks run in no order, and some kinds are rare."""
    at = _minute(rng.randrange(100), rng.choice([-8, 0, 9]))
    key = rng.choice(["a", "a", "ab", "a:b", ""])
    kinds: list[tuple[SessionEntry, set[str]]] = [
        (Message.user(str(index) * rng.choice([1, 200]), timestamp=at), {"message"}),
        (State(index, key, timestamp=at), {"state", f"state:{key}"}),
        (Custom(key, index, timestamp=at), {"custom", f"custom:{key}"}),
        (Label(str(index), timestamp=at), {"label"}),
    ]
    return rng.choices(kinds, [70, 20, 9, 1])[0]


def _random_options(rng: random.Random) -> LoadOptions:
    return LoadOptions(
        entry_types=rng.choice([None, rng.sample(_NAMES, 1), rng.sample(_NAMES, rng.randrange(4))]),
        after_timestamp=rng.choice([None, None, _minute(rng.randrange(100), 5)]),
        after_position=rng.choice([None, None, -1, rng.randrange(_LENGTH + 5)]),
        before_position=rng.choice([None, None, rng.randrange(_LENGTH + 5)]),
        last_n_entries=rng.choice([None, None, 0, 1, 2, 50, rng.randrange(_LENGTH + 5)]),
    )


def _model(log: list[tuple[SessionEntry, set[str]]], options: LoadOptions) -> list[int]:
    """The positions that the options ask for, worked out without `LoadOptions.apply`."""
    start = 0 if options.after_position is None else options.after_position + 1
    found = [*range(len(log))][start : options.before_position]
    if options.entry_types is not None:
        found = [at for at in found if log[at][1].intersection(options.entry_types)]
    if options.after_timestamp is not None:
        found = [at for at in found if log[at][0].timestamp > options.after_timestamp]
    return found[::-1][: options.last_n_entries][::-1]


async def _ids(store: SessionStore, **options: Any) -> str:
    return "".join(meta.id for meta in await store.list(**options))


class QueryTests(ContractPart):
    @pytest.mark.parametrize("batches", ["small", "large", "saved then mixed"])
    async def test_load_options_agree_with_a_plain_model(self, store: SessionStore, batches: str) -> None:
        rng = random.Random(batches)
        log = [_random_entry(rng, index) for index in range(_LENGTH)]
        entries = [entry for entry, _ in log]
        sizes = {"small": [1, 2, 7], "large": [270], "saved then mixed": [1, 3, 60]}[batches]
        written = 0
        if batches == "saved then mixed":
            written = (await store.save("s", SessionMeta("s"), entries[:150])).entry_count
        while written < _LENGTH:
            written = (await store.append("s", entries[written : written + rng.choice(sizes)])).entry_count
        for options in (LoadOptions(), *(_random_options(rng) for _ in range(80))):
            meta, loaded = await store.load("s", options)
            expected = _model(log, options)
            assert [entry.position for entry in loaded] == expected, options
            assert loaded == [entries[position] for position in expected], options
            assert meta.entry_count == _LENGTH

    async def test_entry_types_may_be_classes(self, store: SessionStore) -> None:
        entries = [Message.user("a"), State(1, "key"), Label("b")]
        await store.append("s", entries)
        assert (await store.load("s", LoadOptions(entry_types=[Label, State]))).entries == entries[1:]

    async def test_list_filters_and_puts_the_last_written_first(self, store: SessionStore) -> None:
        for number, id in enumerate("cadb"):
            owner, parent = ["u", "U"][number % 2], None if id == "c" else "c"
            at = _minute(number, zone=-number)
            await store.save(id, SessionMeta(id, updated_at=at, owner=owner, parent_id=parent), [])
        assert await _ids(store) == "bdac"
        assert await _ids(store, owner="u") == "dc"
        assert await _ids(store, owner="%") == await _ids(store, owner="") == ""
        assert await _ids(store, parent_id="c") == "bda"
        assert await _ids(store, parent_id="c", owner="U", offset=1, limit=1) == "a"
        assert await _ids(store, updated_after=_minute(1, zone=9)) == "bd"
        assert await _ids(store, updated_after=_minute(0), updated_before=_minute(3, zone=-9)) == "da"
        await store.append("c", said("now"))
        assert await _ids(store) == "cbda"

    async def test_pages_cover_each_session_once_even_with_equal_times(self, store: SessionStore) -> None:
        for number, id in enumerate("aB😀\uffffé\ud83dzZ"):
            await store.save(id, SessionMeta(id, updated_at=_minute(number // 6)), [])
        whole = await store.list()
        assert len(whole) == 8
        assert await store.list(limit=0) == await store.list(offset=8) == []
        for index, meta in enumerate(whole):
            assert await store.list(offset=index, limit=3) == whole[index : index + 3]
            assert await store.list(after=meta, limit=3) == whole[index + 1 : index + 4]
        await store.delete(whole[2].id)
        await store.append("newcomer", said("hi"))
        assert await store.list(after=whole[2]) == whole[3:]

    async def test_metadata_filters_take_keys_and_values_literally(self, store: SessionStore) -> None:
        filters: list[dict[str, Any]] = [
            *({key: 1} for key in ("a.b", "a", "A", "", "$", "a[0]", 'a"b', "a' OR '1'='1", "%", "$.a")),
            *({"a": value} for value in (True, "1", None, "null", [1], {"b": 1}, 2**70, 0, False)),
        ]
        for number, metadata in enumerate(filters):
            await store.update(f"{number},", metadata={**metadata, "all": "yes"})
        for number, metadata in enumerate(filters):
            assert await _ids(store, metadata=metadata, limit=1) == f"{number},", metadata
            assert await _ids(store, metadata={**metadata, "all": "yes"}) == f"{number},", metadata
        assert await _ids(store, metadata={"a": 1, "all": "no"}) == ""
