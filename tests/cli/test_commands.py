"""The commands, each run as a real process."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from agentstate import Image, Message, SyncSessionStore, Thinking, ToolCall, connect
from agentstate.backends.postgres.settings import is_url
from tests.postgres.sql import sql

CHAT = json.dumps([{"role": "user", "content": "High tide?"}, {"role": "assistant", "content": "At six."}])
ODD = "\x1b[2J\x9b\x07\r[bold]x[/oops] :smile: \ud83d \u202e 部署"


def fill(location, sessions, **description):
    with SyncSessionStore(connect(location)) as store:
        for id, messages in sessions.items():
            store.append(id, messages)
            store.update(id, **description)


def failure(result, status=1):
    """The one line that a failed command printed."""
    assert result.returncode == status
    (line,) = result.stderr.splitlines()
    return line


def test_import_goes_on_past_bad_files_and_adds_nothing_twice(cli, any_location, tmp_path):
    (tmp_path / "bad.json").write_text("[\n{")
    (tmp_path / "tide.json").write_text(CHAT)
    first = cli("import", "bad.json", "absent.json", "tide.json", "--store", any_location)
    assert first.returncode == 1
    bad, absent = first.stderr.splitlines()
    assert "bad.json: line 2" in bad
    assert "absent.json: it cannot be read" in absent
    assert "(openai_chat, 2 messages)" in first.stdout

    second = cli("import", "tide.json", "--json", env={"AGENTSTATE_STORE": any_location})
    assert second.returncode == 0
    assert json.loads(second.stdout)[0]["sessions"][0]["created"] is False
    (meta,) = json.loads(cli("list", "--json", "--store", any_location).stdout)
    assert (meta["title"], meta["entry_count"], meta["sequence"]) == ("High tide?", 2, 1)
    assert (tmp_path / "tide.json").read_text() == CHAT


@pytest.mark.parametrize("command", [["list"], ["show", "x"]])
def test_reading_never_creates_a_store(cli, any_location, command):
    assert "does not exist" in failure(cli(*command, "--store", any_location))
    assert not os.path.exists(any_location)
    if is_url(any_location):
        schema = any_location.rpartition("=")[2]
        assert sql(any_location, "SELECT FROM pg_namespace WHERE nspname = $1", schema) == []


def test_list_filters_and_limits(cli, location):
    fill(location, {"old": [Message.user("1")], "new": [Message.user("2")]}, owner="a")
    fill(location, {"other": [Message.user("3")]}, owner="b")
    listed = cli("list", "--owner", "a", "--limit", "1", "--store", location).stdout
    assert [line.split()[0] for line in listed.splitlines()] == ["ID", "new"]


def test_list_reports_an_unreadable_session_and_lists_the_rest(cli, tmp_path):
    fill(tmp_path / "s", {"good": [Message.user("1")], "hurt": [Message.user("2")]})
    path = tmp_path / "s" / "hurt.jsonl"
    path.write_bytes(path.read_bytes().replace(b"hurt", b"hirt"))
    result = cli("list", "--store", "s")
    assert "hurt" in failure(result)
    assert "good" in result.stdout


def test_show_takes_an_id_or_an_unambiguous_prefix(cli, any_location):
    fill(
        any_location, {id: [Message.user("first"), Message.user(f"in {id}.")] for id in ("ab", "abc1", "abd")}
    )
    assert "in ab." in cli("show", "ab", "--store", any_location).stdout
    shown = json.loads(cli("show", "abc", "--last", "1", "--json", "--store", any_location).stdout)
    assert [(each["position"], each["content"]) for each in shown["messages"]] == [(1, "in abc1.")]
    assert "3 ids: ab, abc1, abd" in failure(cli("show", "a", "--store", any_location))
    assert "no session" in failure(cli("show", "z", "--store", any_location))


def test_show_prints_each_kind_of_part(cli, tmp_path):
    reply = Message.assistant(Thinking("Hmm."), "One\n[9] user", ToolCall("c1", "tide", {"port": "Brest"}))
    result = Message.tool("c1", [Image(data="AAAA", media_type="image/png")], is_error=True)
    fill(tmp_path / "s", {"a": [reply, result]})
    assert cli("show", "a", "--store", "s").stdout.splitlines()[3:] == [
        "[0] assistant",
        "  thinking:",
        "    Hmm.",
        "  One",
        "  [9] user",
        '  call c1: tide {"port": "Brest"}',
        "",
        "[1] tool",
        "  error of c1:",
        "    image: image/png, 3 bytes",
    ]


def test_stored_text_stays_text(cli, tmp_path):
    fill(tmp_path / "s", {f"a{ODD}": [Message.assistant(ODD, ToolCall(ODD, ODD), model=ODD)]}, title=ODD)
    for command in (["list"], ["show", "a"]):
        printed = cli(*command, "--store", "s", env={"FORCE_COLOR": "1"}).stdout
        assert r"\x1b[2J\x9b\x07\r[bold]x[/oops] :smile: \ud83d \u202e 部署" in printed
        assert printed.replace("\n", "").isprintable()
    assert r"\u90e8" in cli("list", "--store", "s", env={"PYTHONIOENCODING": "ascii"}).stdout
    assert json.loads(cli("show", "a", "--json", "--store", "s").stdout)["messages"][0]["model"] == ODD


def test_a_terminal_gets_colour(cli, tmp_path):
    reader, terminal = pytest.importorskip("pty").openpty()
    fill(tmp_path / "s", {"a": [Message.user("hello")]})
    cli("show", "a", "--store", "s", stdout=terminal, env={"TERM": "xterm"})
    os.close(terminal)
    with open(reader, "rb", buffering=0) as screen:
        assert b"\x1b[1m" in screen.read(4096)


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_a_closed_pipe_is_quiet_and_stops_no_import(cli, tmp_path, flags):
    for name in "ab":
        (tmp_path / name).write_text(CHAT.replace("High", name))
    reader, writer = os.pipe()
    os.close(reader)
    result = cli("import", "a", "b", "--store", "s", *flags, stdout=writer)
    os.close(writer)
    assert (result.returncode, result.stderr) == (0, "")
    assert len(list((tmp_path / "s").glob("*.jsonl"))) == 2


@pytest.mark.parametrize("arguments", [["lst"], ["show"], ["list", "--limit", "-1"]])
def test_wrong_usage_is_one_line_and_status_2(cli, arguments):
    assert "--help" in failure(cli(*arguments), 2)


def test_the_version_is_the_newest_in_the_changelog(cli):
    newest = (Path(__file__).parents[2] / "CHANGELOG.md").read_text().split("\n## ")[1].split()[0]
    assert cli("--version").stdout == f"agentstate {newest}\n"


def test_the_library_does_not_load_the_command_line():
    code = "import sys; from agentstate import *; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "agentstate" in loaded
    assert not loaded & {"agentstate.cli", "typer", "rich"}
