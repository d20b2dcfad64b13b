"""`show`, and its agreement with the pages and `pending`."""

import html
import json
import os
import re
import shlex
import signal
import subprocess
import threading
from contextlib import suppress

import pytest

from agentstate import Message, PendingToolCall, RunCancelled, RunPaused, ToolCall, connect
from agentstate.exporting import export_folder
from agentstate.records.entries import Compaction
from agentstate.records.runs import RunMark
from agentstate.runs import report
from tests.cli.test_runs import pause, plain, run  # noqa: F401
from tests.forks import PROCESSES

pytestmark = pytest.mark.anyio


async def pages(store, folder, id):
    """The text of the session's page and of the index."""
    files = await export_folder(store, folder, "html", session_ids=[id], overwrite=True)
    texts = (re.sub("(?s)<(style|script)>.*?</\\1>|<.*?>", "", each.read_text()) for each in files)
    return [html.unescape(each) for each in texts]


async def test_every_view_gives_the_command_of_pending_until_it_is_run(plain, run, cli, tmp_path):  # noqa: F811
    pause(plain.session("it's"), ToolCall("c", "refund"))
    command = re.search("agentstate approve .*?(?=  )", run("pending").stdout)[0]
    async with connect(tmp_path / "s") as store:
        for text in [*await pages(store, tmp_path / "site", "it's"), run("show", "it").stdout]:
            assert command in text and "waiting for a decision" in text
        assert cli(*shlex.split(command)[1:]).returncode == 0
        for text in [*await pages(store, tmp_path / "site", "it's"), run("show", "it").stdout]:
            assert "ready" in text and not re.search("waiting|needs approval|agentstate approve", text)


KILLED = """
import os
from agentstate import *
with SyncSessionStore(connect("s")) as store, store.session("killed").turn("Go") as turn:
    turn.add(Message.assistant(ToolCall("a", "look"), ToolCall("b", "pay"), ToolCall("c", "mail")))
    look, pay, _ = turn.open_calls()
    turn.call_tool(look, str)
    turn.call_tool(pay, lambda: os.kill(os.getpid(), 9))
"""


async def test_after_a_kill_every_view_asks_for_a_settlement(run, tmp_path):  # noqa: F811
    assert PROCESSES.python("-c", KILLED, cwd=tmp_path).returncode == -signal.SIGKILL
    shown = run("show", "killed", "--context").stdout
    assert "call b: pay (outcome unknown)\n  call c: mail (not started)" in shown
    assert "Interrupted" not in shown
    async with connect(tmp_path / "s") as store:
        for text in [*await pages(store, tmp_path / "site", "killed"), shown]:
            assert 'waiting for the outcome of "pay" to be settled' in text
            assert "goes on" not in text and "decision" not in text
        assert 'data-kind="ready waiting"' in (tmp_path / "site/index.html").read_text()
        assert run(*shlex.split(re.search("settle --result .*", shown)[0])).returncode == 2
        settled = run("settle", "killed", "--result", "TEXT", "--json")  # Any other text is a result.
        assert json.loads(settled.stdout)["result"] == "TEXT" and await store.pending() == []


async def test_a_question_is_told_from_an_approval_and_unread_messages_are_counted(plain, tmp_path):  # noqa: F811
    pause(session := plain.session("s"), ToolCall("a", "ask"), ToolCall("b", "pay"))
    session.send("By the way")
    async with connect(tmp_path / "s") as store:
        for text in await pages(store, tmp_path / "site", "s"):
            assert 'a decision on "pay" and for an answer to "ask". It has 1 unread message.' in text
            assert "By the way" in text and re.search(r"xported at \d{4}-", text)


async def test_a_tool_that_outlasts_a_cancellation_is_still_running(tmp_path):
    store, seen = connect("memory://"), []

    async def pay():
        await store.session("s").cancel()
        seen.extend(await pages(store, tmp_path, "s"))

    with pytest.raises(RunCancelled):
        async with store.session("s").turn("Go") as turn:
            await turn.add(Message.assistant(ToolCall("c", "pay"), ToolCall("d", "mail")))
            await turn.call_tool((await turn.open_calls())[0], pay)
    assert re.search(r"pay\s+running", seen[0]) and re.search(r"mail\s+to be skipped", seen[0])


async def test_a_call_that_pending_does_not_list_asks_for_nothing(tmp_path):
    store = connect("memory://")
    for id in ("rewound", "interrupted"):
        async with store.session(id).turn("Go") as turn:
            await turn.add(Message.assistant(ToolCall("c", "refund")))
            with suppress(RunPaused):
                await turn.call_tool(*await turn.open_calls(), print, needs_approval=True)
    await store.session("rewound").rewind(0)
    await store.session("interrupted").send("No", interrupt=True)
    assert await store.pending() == []
    for id in ("rewound", "interrupted"):
        assert "needs approval" not in (await pages(store, tmp_path, id))[0]


async def test_live_and_failed_runs_have_their_commands(tmp_path):
    store, seen = connect("memory://"), []

    async def pay():
        seen.extend(await pages(store, tmp_path, "s"))

    async with store.session("s").turn("Go") as turn:
        await turn.add(Message.assistant(ToolCall("c", "pay")))
        await turn.call_tool(*await turn.open_calls(), pay)
    assert [('a call of "pay"' in each, "agentstate cancel s\n" in each) for each in seen] == [
        (True, True)
    ] * 2
    assert "outcome unknown" not in seen[0]
    await store.append("f", [RunMark("started", "r", 0), RunMark("failed", "r", 0, reason="KeyError")])
    for text in await pages(store, tmp_path, "f"):
        assert "gave up: KeyError" in text and "agentstate retry f\n" in text


async def test_a_parent_shows_what_its_subagent_waits_for(tmp_path):
    store = connect("memory://")

    async def delegate():
        async with (await turn.child(call)).turn("Refund") as inner:
            await inner.add(Message.assistant(ToolCall("c", "refund")))
            await inner.call_tool(*await inner.open_calls(), print, needs_approval=True)

    with suppress(RunPaused):
        async with store.session("s").turn("Go") as turn:
            await turn.add(Message.assistant(ToolCall("d", "delegate")))
            (call,) = await turn.open_calls()
            await turn.call_tool(call, delegate)
    (waiting,) = await store.pending()
    for text in await pages(store, tmp_path, "s"):
        assert f"in the subagent {waiting.session_id}" in text
        assert f"agentstate approve {waiting.session_id} {waiting.idempotency_key}" in text
    assert f'href="{waiting.session_id}' not in (tmp_path / "s.html").read_text()  # It has no page yet.
    await export_folder(store, tmp_path, "html", overwrite=True)
    assert (tmp_path / "s.html").read_text().count(f'href="{waiting.session_id}.html"') == 3
    assert 'Parent: <a href="s.html">' in (tmp_path / f"{waiting.session_id}.html").read_text()


@pytest.mark.parametrize("id", ["a b", "-$(it's)", "tab\t\\'é\x1b"])
def test_a_shell_reads_the_command_as_it_was_meant(id, tmp_path):
    call = PendingToolCall("c", "pay", {}, "needs_approval", id, "key")
    command = report.decisions(connect(tmp_path / "my store"), call)[0]
    assert command.isprintable()
    script = f'agentstate() {{ printf "%s\\n" "$@"; }}; {command}'
    words = subprocess.run(["bash", "-c", script], capture_output=True, encoding="utf-8").stdout.split("\n")
    assert {*words} - {"--", ""} == {"approve", id, "key", "--store", str(tmp_path / "my store")}


@pytest.mark.parametrize(
    ("location", "is_shown"),
    [
        ("postgresql://me@localhost/db?schema=a", True),
        ("postgresql://me:secret@localhost/db", False),
        ("postgresql://me@localhost/db?password=secret", False),
        ("host=localhost password=secret", False),
    ],
)
def test_a_command_never_has_a_password(location, is_shown):
    pytest.importorskip("asyncpg")
    command = report.decisions(connect(location), PendingToolCall("c", "pay", {}, "unknown", "s", "key"))[0]
    assert shlex.split(command)[6:] == (["--store", location] if is_shown else [])


def test_the_context_is_what_the_model_is_sent(plain, run):  # noqa: F811
    plain.append(
        "s",
        [Message.user("old"), Message.assistant("older"), Message.user("new"), Compaction("In short", 0, 2)],
    )
    shown = run("show", "s", "--context").stdout
    assert "[added] user\n  In short\n\n[2] user\n  new" in shown and "old" not in shown
    messages = json.loads(run("show", "s", "--context", "--last", "1", "--json").stdout)["messages"]
    assert [each["content"] for each in messages] == ["new"]


def test_only_a_terminal_gets_long_output_shortened(plain, cli):  # noqa: F811
    def on_terminal(*flags):
        reader, terminal = pytest.importorskip("pty").openpty()
        pieces = []

        def read():
            with suppress(OSError):
                pieces.extend(iter(lambda: os.read(reader, 65536), b""))

        (thread := threading.Thread(target=read)).start()
        cli("show", "s", "--store", "s", *flags, stdout=terminal, env={"TERM": "dumb"})
        os.close(terminal)
        thread.join()
        os.close(reader)
        return b"".join(pieces).decode()

    output = "".join(f"line {number}\n" for number in range(200))
    call = ToolCall("c", "edit", {"new": "a\nb"})
    plain.append("s", [Message.assistant(call), Message.tool("c", output), Message.user("w" * 50_000)])
    short, piped = on_terminal(), cli("show", "s", "--store", "s").stdout
    assert "line 0" in short and "line 199" in short and "line 100" not in short and len(short) < 5000
    assert short.count("--full shows them") == 2 and "      a\r\n      b" in short
    assert "line 100" in piped and '{"new": "a\\nb"}' in piped and "line 100" in on_terminal("--full")
