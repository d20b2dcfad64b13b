import pytest

conformance = pytest.importorskip("langgraph.checkpoint.conformance")

from agentstate.integrations.langgraph import AgentStateSaver  # noqa: E402

pytestmark = pytest.mark.anyio


async def test_all_81_conformance_tests_pass(store):
    @conformance.checkpointer_test(name="AgentStateSaver")
    async def factory():
        for meta in await store.list():
            await store.delete(meta.id)
        yield AgentStateSaver(store)

    results = (await conformance.validate(factory)).results.values()
    assert [failure for result in results for failure in result.failures] == []
    assert sum(result.tests_passed for result in results) == 81
