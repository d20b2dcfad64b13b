import asyncio
import uuid

import pytest

from agentstate import FormatError, InvalidValue

sdk = pytest.importorskip("claude_agent_sdk")
from claude_agent_sdk.testing import run_session_store_conformance  # noqa: E402

from agentstate.integrations.claude import AgentStateTranscripts  # noqa: E402

pytestmark = pytest.mark.anyio
KEY = {"project_key": "shop", "session_id": "s"}


def line(id, text="Hello", **more):
    return {"type": "user", "uuid": id, "message": {"role": "user", "content": text}, **more}


async def test_conformance_with_nothing_skipped(store):
    async def emptied():
        for meta in await store.list():
            await store.delete(meta.id)
        return AgentStateTranscripts(store)

    optional = {"list_sessions", "list_session_summaries", "delete", "list_subkeys"}
    assert optional <= vars(AgentStateTranscripts).keys()
    await run_session_store_conformance(emptied)


async def test_racing_writers_store_each_uuid_once(store):
    writers = [AgentStateTranscripts(store) for _ in range(4)]
    batch = [line("a"), line("b"), line("a")]
    await asyncio.gather(*(writer.append(KEY, batch) for writer in writers))
    tag = {"type": "tag", "tag": "x"}
    await writers[0].append(KEY, [line("b"), tag, line("c"), tag])
    assert await writers[1].load(KEY) == [line("a"), line("b"), tag, line("c"), tag]

    await writers[1].delete(KEY)
    await writers[1].append(KEY, [line("z")])
    await writers[0].append(KEY, [line("a")])
    assert await writers[0].load(KEY) == [line("z"), line("a")]


async def test_the_sdks_own_functions(store, tmp_path):
    transcripts, id, folder = AgentStateTranscripts(store), str(uuid.uuid4()), str(tmp_path)
    key = {"project_key": sdk.project_key_for_directory(folder), "session_id": id}
    await transcripts.append(key, [line(str(uuid.uuid4()), "Find the walrus", sessionId=id, parentUuid=None)])
    await sdk.rename_session_via_store(transcripts, id, "Zoo", directory=folder)
    session = store.session(transcripts.session_id(key))
    assert [message.text for message in await session.messages()] == ["Find the walrus"]
    await session.fork()
    (info,) = await sdk.list_sessions_from_store(transcripts, directory=folder)
    assert (info.custom_title, info.first_prompt) == ("Zoo", "Find the walrus")
    fork = await sdk.fork_session_via_store(transcripts, id, directory=folder)
    assert len(await sdk.get_session_messages_from_store(transcripts, fork.session_id, directory=folder)) == 1


async def test_odd_keys_stay_apart_and_bad_input_is_refused(store):
    transcripts = AgentStateTranscripts(store)
    pairs = [("a:b", "c"), ("a", "b:c"), ("p" * 600, "1"), ("p" * 600, "2")]
    keys = [{"project_key": project, "session_id": session} for project, session in pairs]
    for index, key in enumerate(keys):
        await transcripts.append(key, [line("u", str(index))])
    assert [await transcripts.load(key) for key in keys] == [[line("u", str(n))] for n in range(4)]
    with pytest.raises(FormatError, match=r"data\[1\].type"):
        await transcripts.append(KEY, [line("a"), {}])
    with pytest.raises(InvalidValue, match="session_id"):
        await transcripts.load({"project_key": "shop"})
    assert await transcripts.load(KEY) is None
