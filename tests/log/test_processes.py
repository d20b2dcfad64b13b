"""Stores across processes, event loops, threads, forks and exits."""

import asyncio
import os

import anyio
import pytest

from agentstate import Message, connect
from agentstate.backends.postgres.settings import is_url
from tests.log.programs import run, run_forked, run_together, stored_texts


def test_four_processes_appending_to_one_session_lose_nothing(any_location):
    code = """
        async def main():
            for n in range(40):
                await store.append("s", [Message.user(f"{sys.argv[2]} {n}")] * 2)
                await store.append("once", [Message.user(str(n))], idempotency_key=str(n))
        asyncio.run(main())
    """
    run_together(code, any_location, 4)
    texts = stored_texts(any_location)
    assert texts[::2] == texts[1::2]
    for writer in "0123":
        assert [text for text in texts[::2] if text[0] == writer] == [f"{writer} {n}" for n in range(40)]
    assert stored_texts(any_location, "once") == [str(n) for n in range(40)]


def test_processes_that_rewrite_one_session_lose_no_update(any_location):
    code = """
        async def main():
            for n in range(15):
                await say("appended")
                while True:
                    meta, entries = await store.load("s")
                    try:
                        await store.save("s", meta, [*entries, Message.user("saved")])
                        break
                    except SequenceConflict:
                        pass
        asyncio.run(main())
    """
    run_together(code, any_location, 3)
    assert sorted(stored_texts(any_location)) == ["appended"] * 45 + ["saved"] * 45


@pytest.mark.anyio
async def test_follow_starts_at_the_end_and_sees_another_process(any_location):
    async with connect(any_location) as store:
        await store.append("s", [Message.user("before")])
        follower = store.session("s").follow(poll_interval=0.01)
        first = asyncio.ensure_future(anext(follower))
        await asyncio.to_thread(run_forked, "for text in 'ab': asyncio.run(say(text))", any_location)
        with anyio.fail_after(20):
            assert [(await first).text, (await anext(follower)).text] == ["a", "b"]


def test_a_global_serves_many_loops_and_threads_and_exits_unclosed(any_location):
    code = """
        for text in "ab":
            asyncio.run(say(text))
        asyncio.run(store.close())
        for text in "cd":
            thread = threading.Thread(target=asyncio.run, args=[say(text)])
            thread.start()
            thread.join()
        SyncSessionStore(store).append("s", [Message.user("e")])
        asyncio.run(BlockingSessionStore(SyncSessionStore(store)).append("s", [Message.user("f")]))
    """
    assert run(code, any_location).stderr == ""
    assert stored_texts(any_location) == [*"abcdef"]


def test_an_unclosed_store_exits_after_an_uncaught_exception(any_location):
    code = """
        async def main():
            await say("a")
            raise ZeroDivisionError
        asyncio.run(main())
    """
    assert run(code, any_location, status=1).stderr.endswith("ZeroDivisionError\n")
    assert stored_texts(any_location) == ["a"]


def test_a_loop_closed_with_calls_pending_leaves_the_store_usable(any_location):
    code = """
        for ticks in range(1, 6):
            loop = asyncio.new_event_loop()
            tasks = [loop.create_task(say("abandoned" * 10_000)) for _ in range(3)]
            for _ in range(ticks):
                loop.call_soon(loop.stop)
                loop.run_forever()
            loop.close()
            asyncio.run(say("next"))
    """
    run(code, any_location)
    texts = stored_texts(any_location)
    assert texts.count("next") == 5
    # On a server, a write that nobody waits for has a connection of its own, and may be overtaken.
    assert texts[-1] == "next" or is_url(any_location)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize("front", ["lambda text: asyncio.run(say(text))", "plain"])
def test_a_forked_child_writes_on_after_its_parent_closes(any_location, front):
    code = f"""
        import signal
        def plain(text): SyncSessionStore(store).append("s", [Message.user(text)])
        write = {front}
        write("parent")
        to_parent, to_child = os.pipe(), os.pipe()
        if os.fork() == 0:
            signal.alarm(30)
            os.close(to_child[1])
            write("child")
            os.write(to_parent[1], b".")
            os.read(to_child[0], 1)
            write("child again")
            os._exit(0)
        os.close(to_parent[1])
        os.read(to_parent[0], 1)
        write("parent again")
        asyncio.run(store.close())
        os.write(to_child[1], b".")
        assert os.wait()[1] == 0
    """
    run_forked(code, any_location)
    assert stored_texts(any_location) == ["parent", "child", "parent again", "child again"]
