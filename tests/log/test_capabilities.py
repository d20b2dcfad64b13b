"""A wrapped store is as safe as the store itself, whether or not the adapter forwards its capabilities."""

import dataclasses
from pathlib import Path

import pytest

from agentstate import (
    BlockingSessionStore,
    Capabilities,
    InvalidValue,
    Leases,
    Message,
    Redactor,
    RunMark,
    SessionBusy,
    SessionMigrator,
    SyncSessionStore,
    connect,
)
from tests.forks import PROCESSES
from tests.log.outside_stores import FiveOperationsOnly, Forwarding, MinimalAsyncStore, SyncFiveOperationsOnly
from tests.runs.scripted import Tool, ask, calls

pytestmark = pytest.mark.anyio

FORWARDING = {
    "blocking": lambda store: BlockingSessionStore(SyncSessionStore(store)),
    "factory": lambda store: BlockingSessionStore(lambda: SyncSessionStore(store)),
    "forwarding": Forwarding,
    "stacked": lambda store: Forwarding(BlockingSessionStore(lambda: SyncSessionStore(Forwarding(store)))),
}
ADAPTERS = FORWARDING | {
    "five": FiveOperationsOnly,
    "sync five": lambda store: BlockingSessionStore(SyncFiveOperationsOnly(SyncSessionStore(store))),
}


@pytest.mark.parametrize("adapter", ADAPTERS)
@pytest.mark.parametrize("holder", ["wrapped", "direct"])
@pytest.mark.spread("any_location")
async def test_a_live_run_is_live_from_either_side(any_location, adapter, holder):
    async with connect(any_location) as direct, connect(any_location) as inner:
        stores = [ADAPTERS[adapter](inner), direct]
        mine, other = (each.session("s") for each in (stores if holder == "wrapped" else stores[::-1]))

        async def tool(order):
            assert await other.paused() is None
            with pytest.raises(SessionBusy):
                await other.resume().__aenter__()
            return "checked"

        async with mine.run("Go") as run:
            assert (await run.call_tool(*await ask(run, calls(1)), tool)).text == "checked"


@pytest.mark.parametrize("adapter", ["factory", "five"])
@pytest.mark.spread("location")
async def test_a_direct_store_resumes_after_a_wrapped_holder_is_killed(location, adapter):
    code = f"""
import asyncio, os, agentstate
from tests.log.test_capabilities import ADAPTERS
async def main():
    async with ADAPTERS[{adapter!r}](agentstate.connect({location!r})).session("s").run("Go"):
        os.kill(os.getpid(), 9)
asyncio.run(main())
"""
    assert PROCESSES.python("-c", code, cwd=Path(__file__).parents[2]).returncode == -9
    async with connect(location) as store:
        assert (await store.session("s").paused()).original_input == "Go"


@pytest.mark.parametrize("adapter", ADAPTERS)
async def test_redact_leaves_the_secret_in_no_file(location, tmp_path, adapter):
    def holders():
        return [
            each.name for each in tmp_path.rglob("*") if each.is_file() and b"zanzibar" in each.read_bytes()
        ]

    async with connect(location) as inner:
        store = ADAPTERS[adapter](inner)
        await store.append("s", [Message.user("It is zanzibar")])
        await inner.search("zanzibar")
        assert len(holders()) > 1
        assert await store.redact("zanzibar") == ["s"]
        assert holders() == []


@pytest.mark.parametrize("adapter", FORWARDING)
async def test_an_adapter_drops_no_capability(store_location, adapter):
    async with connect(store_location, migrator=SessionMigrator(2)) as inner:
        store = FORWARDING[adapter](inner)
        own, forwarded = vars(await inner.capabilities()), vars(await store.capabilities())
        assert {name: bool(value) for name, value in forwarded.items()} == {
            name: bool(value) for name, value in own.items()
        }
        first = await store.append("s", [Message.user("a")], idempotency_key="k")
        assert (await store.update("s", title="T")).generation == first.generation
        assert (await store.migrate("s")).version == 2
        await store.copy(target := connect("memory://", migrator=SessionMigrator(2)))
        assert (await target.append("s", [Message.user("a")], idempotency_key="k")).entry_count == 1


async def test_a_wrapped_store_repairs(tmp_path):
    inner = connect(tmp_path / "sessions")
    for text in ("first", "second", "third"):
        await inner.append("s", [Message.user(text)])
    file = tmp_path / "sessions" / "s.jsonl"
    file.write_bytes(file.read_bytes().replace(b"second", b"sXcond"))
    [report] = await FORWARDING["factory"](connect(tmp_path / "sessions")).repair()
    assert report.lost == [(1, 2)]


class Registry(Leases):
    """Stands where a service that all machines can reach would."""

    scope = "registry"

    def __init__(self):
        self.held = set()

    async def hold(self, token):
        self.held.add(token)

    async def release(self, token):
        self.held.discard(token)

    async def is_alive(self, token):
        return token in self.held


async def test_a_backend_supplies_its_own_leases(tmp_path):
    registry = Registry()

    class Shared(FiveOperationsOnly):
        async def capabilities(self):
            return Capabilities(leases=registry)

    async with connect(tmp_path / "agents.db") as direct:
        await Shared(direct).session("s").run("Go").__aenter__()
        assert await Shared(direct).session("s").paused() is None
        registry.held.clear()
        assert await direct.session("s").paused() is None  # It cannot ask the registry.
        async with Shared(direct).session("s").resume() as run:
            await run.call_tool(*await ask(run, calls(1)), tool := Tool())
        assert tool.orders == [1]


@pytest.mark.parametrize("make", [MinimalAsyncStore, lambda: connect("memory://")])
async def test_a_holder_on_another_machine_counts_as_live(make):
    store = make()
    await store.append("s", [RunMark("started", "r", 0, f"machine-0123456789abcdef:{'0' * 32}")])
    with pytest.raises(SessionBusy):
        await store.session("s").resume().__aenter__()
    async with store.session("s").resume(force=True) as run:
        assert run.id == "r"


def test_the_manual_explains_every_capability():
    manual = (Path(__file__).parents[2] / "docs" / "backends.md").read_text(encoding="utf-8")
    assert [each.name for each in dataclasses.fields(Capabilities) if f"| `{each.name}`" not in manual] == []


class Journaled(MinimalAsyncStore):
    """A backend that keeps old bytes until it is told to scrub."""

    def __init__(self):
        super().__init__()
        self.scrubbed = []

    async def capabilities(self):
        async def scrub(ids, shrink):
            self.scrubbed += ids

        return Capabilities(scrub=scrub)


@pytest.mark.parametrize("wrap", [lambda store: store, FiveOperationsOnly])
async def test_a_backend_is_told_to_scrub(wrap):
    store = wrap(inner := Journaled())
    for id in ("deleted", "redacted", "saved"):
        await store.append(id, [Message.user(id)])
    await store.save("saved", *await store.load("saved"))
    await store.delete(id="deleted")
    await store.redact(Redactor(patterns=["^redacted"]), ["redacted"])
    assert set(inner.scrubbed) == {"deleted", "redacted"}


async def test_a_session_made_by_update_has_the_forwarded_version():
    class Versioned(FiveOperationsOnly):
        async def capabilities(self):
            return Capabilities(version=2)

    store = Versioned(connect("memory://", migrator=SessionMigrator(2)))
    assert (await store.update("s", title="T")).version == 2


@pytest.mark.parametrize("wrong", [{"leases": Registry}, {"leases": 1}, {"version": "2"}, {"scrub": 1}])
def test_a_wrong_capability_is_named(wrong):
    with pytest.raises(InvalidValue, match=next(iter(wrong))):
        Capabilities(**wrong)


def test_an_option_of_another_backend_is_named(tmp_path):
    with pytest.raises(InvalidValue, match="vacuum"):
        connect(tmp_path, vacuum=False)
