"""The files of Codex CLI, Gemini CLI and SWE-agent."""

import json

import pytest

from agentstate import connect
from agentstate.formats import anthropic, bedrock, gemini, openai_chat, openai_responses
from agentstate.importing import import_file, import_paths
from agentstate.importing.readers import read_source
from agentstate.records.entries import Compaction, Custom, Message, Rewind, Usage
from agentstate.records.parts import Image, Thinking

pytestmark = pytest.mark.anyio

TIME = "2026-03-01T09:00:00.000Z"
PIXEL = "iVBORw0KGgo="


@pytest.fixture
def store():
    return connect("memory://")


def write(path, values):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(value) + "\n" for value in values))
    return path


class Imported:
    """The one session of a file."""

    async def of(self, store, path):
        result = await import_file(store, path)
        (imported,) = result.sessions
        self.meta, self.entries = await store.load(imported.id)
        self.format, self.skipped = imported.format, result.skipped
        self.messages = [entry for entry in self.entries if isinstance(entry, Message)]
        self.context = await store.session(imported.id).context()
        self.logged, self.sent = (
            [each.text for each in kind if each.text] for kind in (self.messages, self.context)
        )
        self.usage = [each.usage for each in self.messages if each.usage]
        return self

    def all(self, kind):
        return [entry for entry in self.entries if isinstance(entry, kind)]

    def repairs(self, *formats):
        repairs = []
        for format in formats or (openai_responses, openai_chat, anthropic, gemini, bedrock):
            format.to_request(self.messages, on_repair=repairs.append)
        return {repair.kind for repair in repairs}


@pytest.fixture
def bring(store, tmp_path):
    return lambda *values, name="source.jsonl": Imported().of(store, write(tmp_path / name, values))


# Codex CLI.


def line(kind, **payload):
    return {"timestamp": TIME, "type": kind, "payload": payload}


def item(type, **fields):
    return line("response_item", type=type, **fields)


def said(text, role="user"):
    kind = "output_text" if role == "assistant" else "input_text"
    return item("message", role=role, content=[{"type": kind, "text": text}])


def turn(number):
    return [said(f"Q{number}"), said(f"A{number}", "assistant")]


def tokens(total, taken):
    last = {"input_tokens": taken, "cached_input_tokens": 10, "output_tokens": 5}
    info = {"total_token_usage": {"total_tokens": total}, "last_token_usage": last}
    return line("event_msg", type="token_count", info=info)


def numbered(start, lines):
    return [each | {"ordinal": ordinal} for ordinal, each in enumerate(lines, start)]


META = line("session_meta", id="t1", timestamp=TIME, cwd="/ferry")
ENVIRONMENT = "<environment_context>\n<cwd>/ferry</cwd>\n</environment_context>"
CALL = item("function_call", call_id="c1", name="shell", arguments='{"command": "ls"}', metadata={"turn": 1})
OUTPUT = item("function_call_output", call_id="c1", output="Exit code: 2\nOutput:\nno such folder")


async def test_a_rollout_has_each_item_once_and_takes_its_title_from_the_person(bring):
    got = await bring(
        line("session_meta", **META["payload"], base_instructions={"text": "You are a coder."}),
        said("# AGENTS.md instructions for /ferry\n\nBe brief."),
        said(ENVIRONMENT),
        line("turn_context", model="gpt-5"),
        said("# Context from my IDE setup:\n\n## My request for Codex:\nFix the timetable."),
        line("event_msg", type="user_message", message="Fix the timetable."),
        item("ghost_snapshot", ghost_commit={}),
        CALL,
        OUTPUT,
        item("custom_tool_call", call_id="c2", name="apply_patch", input="*** Begin", status="completed"),
        item("custom_tool_call_output", call_id="c2", output={"content": "Done"}),
    )
    assert (got.format, got.meta.title, got.skipped) == ("codex", "Fix the timetable.", [])
    assert [each.role for each in got.messages] == ["system", *["user"] * 3, *["assistant", "tool"] * 2]
    assert [call.arguments for each in got.messages for call in each.tool_calls] == [
        {"command": "ls"},
        {"input": "*** Begin"},
    ]
    assert [result.is_error for each in got.messages for result in each.tool_results] == [True, False]
    assert (got.messages[4].model, got.messages[4].timestamp.hour, got.logged[-1]) == ("gpt-5", 9, "Done")
    assert got.repairs() == set()


async def test_reasoning_and_web_search_go_back_to_openai(bring):
    summary = [{"type": "summary_text", "text": "Look it up."}]
    got = await bring(
        META,
        said("When?"),
        item("reasoning", id="rs_1", summary=summary, content=None, encrypted_content="sealed"),
        item("web_search_call", id="ws_1", status="completed", action={"type": "search", "query": "ferry"}),
        said("At nine.", "assistant"),
        said("Thanks."),
    )
    sent = openai_responses.to_request(got.context)["input"]
    assert (sent[1]["encrypted_content"], sent[2]["action"]["query"]) == ("sealed", "ferry")
    assert got.repairs(openai_responses) == set()


async def test_a_rollout_from_before_the_payload_wrapper(bring):
    state = {"record_type": "state"}
    items = [each["payload"] for each in (said(ENVIRONMENT), said("List."), CALL, OUTPUT)]
    header = {"id": "t0", "timestamp": TIME, "instructions": None}
    for values in ([header, state, *items, state], [{"session": header, "items": items}]):
        got = await bring(*values)
        assert (got.format, got.meta.title, len(got.messages), got.skipped) == ("codex", "List.", 4, [])


@pytest.mark.parametrize("come_first", [True, False])
async def test_each_count_of_tokens_goes_once_to_its_own_response(bring, come_first):
    one, two, answer = tokens(105, 100), tokens(310, 200), said("None.", "assistant")
    lines = [one, CALL, OUTPUT, one, two, answer] if come_first else [CALL, OUTPUT, one, one, answer, two]
    got = await bring(META, said("List."), *lines, two)
    assert [each.usage for each in got.messages] == [None, Usage(90, 5, 10), None, Usage(190, 5, 10)]


async def test_a_compaction_keeps_what_its_history_repeats_and_adds_the_rest(bring):
    pictured = said("Q1")
    pictured["payload"]["content"].append(
        {"type": "input_image", "image_url": f"data:image/png;base64,{PIXEL}"}
    )
    history = [said(text)["payload"] for text in ("Q1", ENVIRONMENT, "So far: ferries.")]
    compacted = line("compacted", message="ferries.", replacement_history=history)
    got = await bring(META, pictured, said("A1", "assistant"), *turn(2), compacted, said("Q3"))
    assert got.sent == ["Q1", ENVIRONMENT, "So far: ferries.", "Q3"]
    assert got.logged == ["Q1", "A1", "Q2", "A2", ENVIRONMENT, "Q3"]
    assert isinstance(got.messages[0].parts[1], Image)
    assert len(got.context[0].parts) == 1


async def test_a_compaction_without_a_history_keeps_the_prompts(bring):
    first, second = (line("compacted", message=text) for text in ("S1", "S2"))
    got = await bring(META, said(ENVIRONMENT), *turn(1), first, *turn(2), second, said("Q3"))
    assert got.sent == ["Q1", "Q2", "S2", "Q3"]


async def test_an_encrypted_compaction_goes_back_to_openai(bring):
    history = [said("Q1")["payload"], {"type": "compaction", "encrypted_content": "sealed"}]
    got = await bring(META, *turn(1), line("compacted", message="", replacement_history=history), said("Q2"))
    assert history[1] in openai_responses.to_request(got.context)["input"]
    assert "A1" not in got.sent


@pytest.mark.parametrize(("turns", "left"), [(0, 6), (1, 5), (2, 2), (9, 0)])
async def test_a_rollback_counts_only_the_persons_turns(bring, turns, left):
    before = ["Q1", "A1", ENVIRONMENT, "Q2", "A2", "Q3"]
    rollback = line("event_msg", type="thread_rolled_back", num_turns=turns)
    got = await bring(META, *turn(1), said(ENVIRONMENT), *turn(2), said("Q3"), rollback, said("Q4"))
    assert (got.sent, got.logged) == ([*before[:left], "Q4"], [*before, "Q4"])


async def test_a_fork_and_a_reverted_thread_start_in_another_file(bring, tmp_path):
    folder = ".codex/sessions/2026/03/01"
    base = {"thread_id": "t1", "end_ordinal_exclusive": 3}
    write(tmp_path / ".codex/archived_sessions/rollout-t1.jsonl", numbered(0, [META, *turn(1), *turn(2)]))
    write(tmp_path / ".codex/session_index.jsonl", [{"id": "t1", "thread_name": name} for name in "AB"])
    reverted = numbered(3, [line("session_meta", id="t1", history_base=base), said("Q3")])
    got = await bring(*reverted, name=f"{folder}/rollout-t1_r2.jsonl")
    assert (got.sent, len(got.logged), got.meta.title) == (["Q1", "A1", "Q3"], 5, "B")
    fork = numbered(3, [line("session_meta", id="t2", forked_from_id="t1", history_base=base), said("Q4")])
    got = await bring(*fork, name=f"{folder}/rollout-t2.jsonl")
    assert got.logged == ["Q1", "A1", "Q4"]
    got = await bring(*fork, said("Q5"), name="elsewhere/rollout-t1.jsonl")
    assert got.logged == ["Q4", "Q5"]
    assert "earlier turns are in the rollout 't1'" in got.skipped[0]


async def test_a_subagent_has_its_own_title_and_only_its_own_tokens(bring):
    source = {"subagent": {"thread_spawn": {"parent_thread_id": "t1"}}}
    got = await bring(
        line("session_meta", id="t3", forked_from_id="t1", source=source),
        META,
        *[line("event_msg", type="task_started", turn_id="t2"), *turn(1), tokens(105, 100)],
        *[line("event_msg", type="task_started", turn_id="t4"), *turn(2), tokens(310, 200)],
    )
    assert (got.meta.title, got.usage) == ("Q2", [Usage(190, 5, 10)])


async def test_what_a_rollout_has_that_cannot_be_read_is_named(bring):
    unreadable = tokens(1, "many")
    got = await bring(META, *turn(1), unreadable, item("telepathy"), line("news"), item("function_call"), 7)
    assert (got.logged, got.usage) == (["Q1", "A1"], [])
    assert [note.split(":")[0] for note in got.skipped[-4:]] == ["line 5", "line 6", "line 7", "line 8"]


# Gemini CLI.

HEADER = {"sessionId": "s1", "projectHash": "h", "startTime": TIME, "lastUpdated": TIME}


def record(id, content=None, **fields):
    kind = "gemini" if id.startswith("A") else "user"
    return {"id": id, "timestamp": TIME, "type": kind, "content": id if content is None else content} | fields


def response(id, output):
    return {"functionResponse": {"id": id, "name": "read", "response": {"output": output}}}


def call(id, *result, status="success"):
    return {"id": id, "name": "read", "args": {"path": id}, "result": [*result] or None, "status": status}


CONTEXT = record("env", [{"text": "<session_context>Today is Sunday.</session_context>"}])
CHAT = [record(id) for id in ("Q1", "A1", "Q2", "A2")]
ACKNOWLEDGED = record("Ack", "Got it. Thanks for the additional context!")


async def test_a_chat_in_one_object(bring):
    picture = {"inlineData": {"mimeType": "image/png", "data": PIXEL}}
    reply = record(
        "A1",
        "Reading.",
        model="gemini-2.5-pro",
        thoughts=[{"subject": "Plan", "description": "Read both."}],
        tokens={"input": 100, "output": 5, "cached": 40, "thoughts": 7, "tool": 1},
        toolCalls=[call("c1", response("c1", "A map"), picture), call("c2", status="cancelled")],
    )
    prompt = record("Q1", [{"text": "See @a"}, {"text": "--- a ---"}], displayContent="See @a")
    notice = record("n", "Request cancelled.", type="info")
    got = await bring(HEADER | {"messages": [CONTEXT, record("c", "/model"), prompt, reply, notice]})
    _, said, found, cancelled = got.messages
    assert (got.format, got.meta.title, len(got.all(Custom))) == ("gemini_cli", "See @a", 3)
    assert said.parts[0] == Thinking("**Plan** Read both.", provider="gemini")
    assert (said.model, said.usage, len(said.tool_calls)) == ("gemini-2.5-pro", Usage(61, 12, 40), 2)
    assert (found.text, found.tool_results[0].parts[1].data) == ("A map", PIXEL)
    assert cancelled.tool_results[0].is_error
    assert got.repairs(gemini, anthropic) == {"reasoning"}


async def test_a_message_or_result_that_is_written_again_counts_once(bring):
    both = [response("c1", "one"), response("c2", "two")]
    got = await bring(
        HEADER,
        record("Q1"),
        record("A1", ""),
        record("A1", "", toolCalls=[call("c1", *both), call("c2", *both)]),
        record("results", both),
        {"$set": {"summary": "Two files"}},
    )
    assert (got.meta.title, got.logged, len(got.messages)) == ("Two files", ["Q1", "one", "two"], 4)
    assert got.repairs() == set()


@pytest.mark.parametrize(
    "rewind",
    [{"$rewindTo": "Q2"}, {"$set": {"messages": CHAT[:2]}}, {"$patch": {"removeIds": ["Q2", "A2"]}}],
)
async def test_rewound_turns_stay_in_the_log(bring, rewind):
    got = await bring(HEADER, *CHAT, rewind, record("Q3"))
    assert (got.sent, got.logged) == (["Q1", "A1", "Q3"], ["Q1", "A1", "Q2", "A2", "Q3"])


async def test_a_saved_checkpoint(bring):
    turns = [("user", CONTEXT["content"]), ("user", [{"text": "Q1"}]), ("model", [{"text": "A1"}])]
    got = await bring(
        {"history": [{"role": role, "parts": parts} for role, parts in turns], "authType": "key"}
    )
    assert (got.meta.title, got.logged) == ("Q1", ["Q1", "A1"])


async def test_resuming_adds_nothing(bring):
    again = [HEADER, {"$set": {"messages": [CONTEXT]}}, {"$set": {"messages": [CONTEXT, *CHAT]}}]
    got = await bring(HEADER, CONTEXT, *CHAT, *again, record("Q3"))
    assert (got.logged, got.all(Rewind)) == (["Q1", "A1", "Q2", "A2", "Q3"], [])


@pytest.mark.parametrize("is_patch", [True, False])
async def test_a_compression_is_a_compaction_that_outlives_a_rewind(bring, is_patch):
    history = [record("S", "Summary"), ACKNOWLEDGED, record("Q2 again", "Q2"), record("A2 again", "A2")]
    patch = {"$patch": {"removeIds": [each["id"] for each in CHAT]}}
    lines = [HEADER, *CHAT, *([*history, patch] if is_patch else [{"$set": {"messages": history}}])]
    got = await bring(*lines, record("Q3"))
    assert (got.sent, got.logged) == (["Summary", "Q2", "A2", "Q3"], ["Q1", "A1", "Q2", "A2", "Q3"])
    assert len(got.all(Compaction)) == 1
    got = await bring(*lines, {"$rewindTo": "Q2 again"}, record("Q4"))
    assert got.sent == ["Summary", "Q4"]


async def test_a_compression_between_a_call_and_its_result_repeats_neither(bring):
    result = response("c1", "A file")
    again = record("A2 again", [{"functionCall": {"id": "c1", "name": "read", "args": {}}}])
    history = [record("S", "Summary"), ACKNOWLEDGED, CHAT[2], again]
    reply = record("A2", "", toolCalls=[call("c1", result)])
    got = await bring(HEADER, *CHAT[:3], reply, {"$set": {"messages": history}}, record("results", [result]))
    assert (got.sent, got.logged) == (["Summary", "Q2", "A file"], ["Q1", "A1", "Q2", "A file"])


async def test_a_masked_output_is_short_in_the_view_and_whole_in_the_log(bring):
    reply = record("A1", "", toolCalls=[call("c1", response("c1", "A long file"))])
    update = {"id": "A1", "toolCalls": [{"id": "c1", "result": [response("c1", "Masked")]}]}
    got = await bring(HEADER, record("Q1"), reply, {"$patch": {"updates": [update]}})
    assert (got.sent, got.logged) == (["Q1", "Masked"], ["Q1", "A long file"])


async def test_outputs_that_are_masked_one_by_one_make_one_compaction(bring):
    lines = [HEADER]
    for n in range(50):
        update = {"id": f"A{n}", "toolCalls": [{"id": f"c{n}", "result": [response(f"c{n}", "Masked")]}]}
        reply = record(f"A{n}", "", toolCalls=[call(f"c{n}", response(f"c{n}", "Long"))])
        lines += [record(f"Q{n}", "Q"), reply, {"$patch": {"updates": [update]}}]
    got = await bring(*lines)
    assert (got.sent, got.logged) == (["Q", "Masked"] * 50, ["Q", "Long"] * 50)
    assert len(got.all(Compaction)) == 1
    got = await bring(*lines, {"$rewindTo": "Q1"})
    assert (got.sent, got.logged) == (["Q", "Masked"], ["Q", "Long"] * 50)


async def test_what_a_chat_has_that_cannot_be_read_is_named(bring):
    got = await bring(
        HEADER, record("Q1"), record("A1", tokens={"input": "many"}), record("Q2", 7), {"$new": 1}
    )
    assert (got.logged, got.usage) == (["Q1", "A1"], [])
    assert [note.split(":")[0] for note in got.skipped] == ["line 5", "the message 'Q2'"]


# Both.


@pytest.mark.parametrize(
    "lines",
    [
        [META, *turn(1), line("compacted", message="S"), *turn(2)],
        [HEADER, CONTEXT, *CHAT, {"$rewindTo": "Q2"}, record("n", type="info"), record("Q3")],
    ],
)
def test_a_file_that_has_grown_starts_with_the_same_entries(tmp_path, lines):
    (whole,) = read_source(write(tmp_path / "a.jsonl", lines), False).sessions
    for count in range(3, len(lines)):
        (start,) = read_source(write(tmp_path / "a.jsonl", lines[:count]), False).sessions
        assert (start.key, start.entries) == (whole.key, whole.entries[: len(start.entries)])


async def test_the_programs_folders_give_their_conversations_and_no_errors(store, tmp_path):
    codex, chats = tmp_path / ".codex", tmp_path / ".gemini/tmp/ferry/chats"
    child = line("session_meta", id="t2", parent_thread_id="t1")
    write(codex / "sessions/2026/03/01/rollout-t1.jsonl", [META, *turn(1)])
    write(codex / "sessions/2026/03/01/rollout-t2.jsonl", [child, *turn(2)])
    write(codex / "sessions/2026/03/01/rollout-t3.jsonl", [META])
    write(chats / "session-2026-03-01T09-00-s1.jsonl", [HEADER, record("Q3")])
    write(chats / "s1/s2.jsonl", [HEADER | {"sessionId": "s2", "kind": "subagent"}, record("Q4")])
    write(chats / "../../idle/logs.json", [[{"sessionId": "s0", "messageId": 0, "message": "/quit"}]])
    for other in (codex / "history.jsonl", codex / "skills/a.json", tmp_path / ".gemini/settings.json"):
        write(other, [{"text": "No conversation"}])
    results = await import_paths(store, [codex, tmp_path / ".gemini"])
    assert [each.error for each in results] == [None] * 8
    assert results[0].skipped == ["skipped, as the program's other files: history.jsonl, skills"]
    metas = {each.title: each for each in await store.list()}
    assert sorted(metas) == ["Q1", "Q2", "Q3", "Q4"]
    assert (metas["Q2"].parent_id, metas["Q4"].parent_id) == (metas["Q1"].id, metas["Q3"].id)


# SWE-agent.


def step(role, content, **fields):
    return {"role": role, "content": content, "agent": "main", "message_type": "observation"} | fields


BASH = {"id": "c1", "type": "function", "function": {"name": "bash", "arguments": '{"command": "ls"}'}}
HISTORY = [
    step("system", "You fix bugs."),
    step("user", "We're solving this.\nISSUE:\nFerries leave late\nEach day."),
    step("assistant", "Looking.", thought="Looking.", action="ls", tool_calls=[BASH]),
    step("tool", [{"type": "text", "text": "ferry.py"}], tool_call_ids=["c1"]),
]


async def test_a_trajectory_with_function_calling(bring):
    info = {
        "submission": "A diff",
        "model_stats": {"tokens_sent": 90, "tokens_received": 9, "instance_cost": "0.5"},
    }
    config = json.dumps({"agent": {"model": {"name": "gpt-4o", "api_key": "secret"}}})
    got = await bring(
        {"trajectory": [], "history": HISTORY, "info": info, "replay_config": config}, name="a.traj"
    )
    reply, result = got.messages[2:]
    assert (got.format, got.meta.title, got.repairs()) == ("swe_agent", "Ferries leave late", set())
    assert (reply.model, reply.usage, reply.cost) == ("gpt-4o", Usage(90, 9), 0.5)
    assert (result.tool_results[0].call_id, result.text) == ("c1", "ferry.py")
    assert [each.data for each in got.all(Custom)] == [info]


async def test_a_demonstration_is_marked_and_gives_no_title(bring):
    demo = step("user", "ISSUE:\nAn example", is_demo=True)
    action = step("assistant", "Looking.\n```\nls\n```", thought="Looking.", action="ls", tool_calls=None)
    got = await bring({"history": [demo, HISTORY[1], action, step("user", "ferry.py"), step("robot", "?")]})
    assert (got.meta.title, got.messages[0].metadata) == ("Ferries leave late", {"is_demo": True})
    assert got.logged[2:] == [action["content"], "ferry.py"]
    assert "history[4].role" in got.skipped[0]


async def test_each_attempt_of_a_retried_run_is_a_session(store, tmp_path):
    attempts = [{"trajectory": [], "history": HISTORY[:count]} for count in (2, 4)]
    result = await import_file(store, write(tmp_path / "a.traj", [{"attempts": attempts, **attempts[1]}]))
    assert [each.message_count for each in result.sessions] == [2, 4]
