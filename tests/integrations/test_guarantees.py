"""The table in docs/frameworks.md: the same scenarios in every framework, on every backend, with real kills."""

import asyncio
import contextlib
import dataclasses
import importlib
import pkgutil
import re
import signal

import pytest
from typer.testing import CliRunner

from agentstate import AgentStateError, connect
from agentstate.cli import output
from agentstate.cli.app import _app
from agentstate.exporting import export_text
from tests.forks import FRAMEWORKS
from tests.integrations import drivers
from tests.integrations.shop import Shop

pytestmark = [pytest.mark.anyio, pytest.mark.spread("any_location")]


def labels():
    for module in pkgutil.iter_modules(drivers.__path__, f"{drivers.__name__}."):
        try:
            found = importlib.import_module(module.name).DRIVERS
        except ImportError as error:
            yield pytest.param(None, id=module.name, marks=pytest.mark.skip(reason=str(error)))
        else:
            yield from (pytest.param((module.name, label), id=label) for label in found)


async def go(driver, location, shop, prompt, if_unknown):
    async with connect(location) as store:
        with contextlib.suppress(AgentStateError):  # What the turn waits for is read from the store.
            await importlib.import_module(driver[0]).DRIVERS[driver[1]](store, shop, prompt, if_unknown)


def go_in_process(barrier, *arguments):
    if barrier:
        barrier.wait(60)
    asyncio.run(go(*arguments))


class Service:
    def __init__(self, driver, location, store, shop):
        self._where, self.label, self.location = (driver, location), driver[1], location
        self.id = getattr(importlib.import_module(driver[0]), "SESSION", "s")
        self.store, self.session, self.shop = store, store.session(self.id), shop

    async def go(self, prompt=None, if_unknown="pause"):
        await go(*self._where, self.shop, prompt, if_unknown)

    async def in_processes(self, count, prompt, if_unknown="pause", **fate):
        arguments = (*self._where, dataclasses.replace(self.shop, **fate), prompt, if_unknown)
        barrier = FRAMEWORKS.Barrier(count) if count > 1 else None
        processes = [
            FRAMEWORKS.Process(target=go_in_process, args=(barrier, *arguments)) for _ in range(count)
        ]
        try:
            for process in processes:
                process.start()
            for process in processes:
                await asyncio.to_thread(process.join, 120)
        finally:
            for process in processes:
                process.kill()
        return [process.exitcode for process in processes]

    async def killed(self, prompt, if_unknown="pause", **fate):
        assert await self.in_processes(1, prompt, if_unknown, **fate) == [-signal.SIGKILL]

    async def command(self, *words):
        output.console.cache_clear()  # It holds the last runner's stream.
        result = await asyncio.to_thread(CliRunner().invoke, _app(), [*words, "--store", self.location])
        assert result.exit_code == 0, result.output
        return result.output

    async def waiting(self, status):
        """The one call that waits, as every view of the store tells it."""
        [call] = await self.store.pending()
        assert (call.session_id, call.status) == (self.id, status)
        assert [run.session_id for run in await self.store.runs()] == [self.id]
        assert [meta.id for meta in (await self.store.prune(keep=0)).spared] == [self.id]
        assert call.tool_name in await self.command("pending")
        for format in ("html", "markdown"):
            page = "".join([piece async for piece in export_text(self.session, format)])
            assert re.search(f"agentstate .* {call.idempotency_key}", page)
        return call

    async def has_ended(self, *effects):
        assert sorted(self.shop.effects) == [*effects]
        assert (await self.session.status(), await self.store.pending()) == ("idle", [])
        assert (await self.session.messages())[-1].text == "Done."


@pytest.fixture(params=labels())
async def service(request, any_location, tmp_path, monkeypatch):
    if any_location.startswith(
        "postgres"
    ):  # Every look at a killed run would wait for its worker to reconnect.
        monkeypatch.setattr("agentstate.backends.postgres.leases._GRACE", 0.02)
    async with connect(any_location) as store:
        yield Service(request.param, any_location, store, shop := Shop(tmp_path / "shop.jsonl"))
    assert shop.all_requests_were_valid


async def test_equal_calls_that_are_meant_each_run_under_their_own_key(service):
    await service.go("charge 1 1")
    await service.go("charge 1")
    await service.has_ended("charge 1", "charge 1", "charge 1")
    assert len(set(service.shop.keys)) == 3
    assert len((await service.store.prune(keep=0)).deleted) == 1


async def test_after_a_kill_in_a_tool_the_turn_waits_until_it_is_settled(service):
    await service.killed("charge 7", dies_at=7)
    await service.go()
    call = await service.waiting("unknown")
    assert (call.arguments, [call.idempotency_key]) == ({"amount": 7}, service.shop.keys)
    assert await service.session.status() == "waiting"
    await service.command("settle", service.id, call.tool_call_id, "--result", "the bank says yes")
    assert await service.session.status() == "ready"
    await service.go()
    await service.has_ended("charge 7")
    assert "the bank says yes" in service.shop.told


@pytest.mark.parametrize("by", ["settle", "if_unknown"])
async def test_a_retry_has_the_same_key(service, by):
    policy = "retry" if by == "if_unknown" else "pause"
    await service.killed("charge 7", policy, dies_at=7)
    if by == "settle":
        await service.session.settle(await service.waiting("unknown"), retry=True)
    await service.go(if_unknown=policy)
    await service.has_ended("charge 7", "charge 7")
    assert len(set(service.shop.keys)) == 1


async def test_after_a_kill_in_one_of_two_tools_the_model_is_told_and_neither_runs_again(service):
    await service.killed("charge 1 2", "report", dies_at=2)
    await service.go(if_unknown="report")
    assert sorted(service.shop.effects) in (["charge 1", "charge 2"], ["charge 2"])
    assert "unknown" in service.shop.told or "not known" in service.shop.told
    assert (await service.session.messages())[-1].text == "Done."


async def test_a_result_outlives_a_kill_in_the_next_model_call(service):
    await service.killed("charge 7", dies_in_model=True)
    if not service.label.startswith("langgraph"):  # It has no hook around a whole turn.
        assert [run.status for run in await service.store.runs()] == ["ready"]
    await service.go()
    await service.has_ended("charge 7")
    assert "receipt for 7" in service.shop.told


async def test_a_new_prompt_after_a_kill_gives_a_valid_request(service):
    await service.killed("charge 7", "report", dies_at=7)
    await service.go("Hello?", "report")
    assert service.shop.effects == ["charge 7"]
    assert "charge 7" in service.shop.told and "Hello?" in service.shop.told


async def test_an_approval_waits_and_may_edit_the_arguments(service):
    await service.go("refund 100")
    await service.go()
    call = await service.waiting("needs_approval")
    assert (service.shop.effects, await service.session.status()) == ([], "waiting")
    await service.command("approve", service.id, call.tool_call_id, "--arguments", '{"amount": 40}')
    assert "ready" in await service.command("runs")
    await service.go()
    await service.has_ended("refund 40")
    assert '{"amount":40}' in service.shop.told


async def test_a_rejected_call_does_not_run(service):
    await service.go("refund 100")
    await service.command(
        "reject", service.id, (await service.waiting("needs_approval")).tool_call_id, "--reason", "too much"
    )
    await service.go()
    await service.has_ended()
    assert "too much" in service.shop.told


async def test_one_approval_is_one_effect_though_the_tool_is_killed(service):
    await service.go("refund 100")
    await service.session.approve(await service.waiting("needs_approval"))
    await service.killed(None, dies_at=100)
    await service.go()
    await service.session.settle(await service.waiting("unknown"), "it went through")
    await service.go()
    await service.has_ended("refund 100")


async def test_two_simultaneous_resumes_run_a_tool_once(service):
    await service.go("refund 100")
    await service.session.approve(await service.waiting("needs_approval"))
    assert await service.in_processes(2, None, delay=0.3) == [0, 0]
    await service.has_ended("refund 100")
