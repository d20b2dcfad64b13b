"""The commands that list, move and decide on runs, each run as a real process."""

import json
import shlex
import threading

import pytest

from agentstate import Message, RunCancelled, RunPaused, SyncSessionStore, ToolCall, connect
from agentstate.runs.report import PLACEHOLDER
from tests.cli.test_commands import ODD, failure


@pytest.fixture
def plain(tmp_path):
    with SyncSessionStore(connect(tmp_path / "s")) as store:
        yield store


@pytest.fixture
def run(cli):
    return lambda *arguments: cli(*arguments, env={"AGENTSTATE_STORE": "s"})


def pause(session, *calls):
    """Leaves a run whose calls of `ask` are deferred, and whose others need approval."""
    with session.turn("Go") as turn:
        turn.add(Message.assistant(*calls))
        for call in turn.open_calls():
            with pytest.raises(RunPaused):
                turn.defer(call) if call.name == "ask" else turn.call_tool(call, print, needs_approval=True)


def test_runs_and_list_give_the_status(plain, run):
    plain.append("done", [Message.user("hi")])
    plain.session("new").send("hi")
    plain.session("new").update(owner="ann")
    pause(plain.session("held"), ToolCall("c", "refund"))
    assert [line.split()[:2] for line in run("runs").stdout.splitlines()[1:]] == [
        ["new", "ready"],
        ["held", "waiting"],
    ]
    assert [each["session_id"] for each in json.loads(run("runs", "--owner", "ann", "--json").stdout)] == [
        "new"
    ]
    assert run("runs", "--status", "failed").stderr == "No run is failed.\n"
    statuses = {"done": "idle", "new": "ready", "held": "waiting"}
    assert {each["id"]: each["status"] for each in json.loads(run("list", "--json").stdout)} == statuses
    assert {row[0]: row[5] for row in map(str.split, run("list").stdout.splitlines()[1:])} == statuses


def test_a_message_is_sent_once_and_shown_as_text(plain, run):
    pause(session := plain.session("order"), ToolCall("c", "refund"))
    for _ in range(2):
        assert run("send", "ord", "No!", "--interrupt", "--idempotency-key", "k").stdout == "Sent to order.\n"
    session.send(ODD)
    shown, tail = run("show", "ord").stdout, run("tail", "ord").stdout
    assert shown.count("[unread] user\n  No!") == 1 and ", ready\n" in shown
    assert 'run sent (interrupt) "No!"' in tail and "\x1b" not in shown + tail
    assert [each["content"] for each in json.loads(run("show", "ord", "--json").stdout)["unread"]] == [
        "No!",
        ODD,
    ]
    with session.turn() as turn:
        assert turn.open_calls() == []
    assert "no session" in failure(run("send", "other", "Hello"))
    assert run("send", "ord", "Hello", "--create").stdout == "Sent to ord.\n"


def test_cancel_reaches_a_live_run(plain, run):
    with pytest.raises(RunCancelled, match="enough"), plain.session("order").turn("Go") as turn:
        assert run("cancel", "ord", "--reason", "enough").returncode == 0
        turn.context()
    assert "no open run" in failure(run("cancel", "ord"))


def test_a_failed_run_is_explained_and_retried(plain, run):
    session, stop = plain.session("order"), threading.Event()
    session.send("Go")
    options = {"stop": stop, "max_attempts": 1}
    worker = threading.Thread(target=plain.work, args=[lambda turn: 1 / 0], kwargs=options)
    worker.start()
    try:
        next(event for event in session.events() if event.kind == "failed")
    finally:
        stop.set()
        worker.join()
    assert "ZeroDivisionError" in run("runs", "--status", "failed").stdout
    assert run("retry", "ord").returncode == 0
    assert session.status() == "ready"
    session.cancel()
    assert "it is idle" in failure(run("retry", "ord"))


@pytest.mark.parametrize("id", ["order", "-it's odd"])
def test_the_command_that_pending_prints_answers_once(plain, run, id):
    pause(session := plain.session(id), ToolCall("c", "ask"))
    heading, row = run("pending").stdout.splitlines()
    _, *pasted = shlex.split(row[heading.index("COMMAND") : heading.index("TOOL")])
    assert "nothing was recorded" in run(*pasted).stderr and plain.pending()
    command = [word.replace(PLACEHOLDER, "blue") for word in pasted]
    assert run(*command).stdout == f'Answered ask {{}} in {id}.\n  result: "blue"\n'
    assert session.messages()[-1].text == "blue"
    assert "has no call" in failure(run(*command))


def test_an_approval_replaces_all_the_arguments(plain, run):
    pause(session := plain.session("order"), ToolCall("c", "refund", {"amount": 50, "fee": 1}))
    for wrong in ("[1]", '{"amount": NaN}'):
        result = run("approve", "ord", "--arguments", wrong)
        assert result.returncode == 2 and "must be a JSON object" in result.stderr
    result = run("approve", "ord", "--arguments", '{"amount": 40}', "--by", "lead")
    assert result.stdout == 'Approved refund {"amount": 40} in order.\n'
    assert 'edited call 1 of [2] by lead to {"amount": 40}' in run("tail", "ord").stdout
    assert (
        'approved as edited, not run yet: refund {"amount": 40}' in run("show", "ord", "--last", "0").stdout
    )
    with session.turn() as turn:
        assert json.loads(turn.call_tool(*turn.open_calls(), lambda **given: given).text) == {"amount": 40}
    assert 'approved by lead with other arguments: refund {"amount": 40}' in run("show", "ord").stdout
    (made,) = json.loads(run("show", "ord", "--json").stdout)["decisions"]
    assert [made[each] for each in ("by", "edited", "arguments")] == ["lead", True, {"amount": 40}]


def test_an_id_that_two_calls_share_never_decides_the_other(plain, run):
    pause(plain.session("order"), ToolCall("c", "refund", {"n": 1}), ToolCall("c", "refund", {"n": 2}))
    first, second = plain.pending()
    assert first.idempotency_key in failure(run("approve", "ord", "c"))
    assert run("approve", "ord", first.idempotency_key).returncode == 0
    assert "several calls" in failure(run("approve", "ord", "c"))
    assert plain.pending() == [second]
