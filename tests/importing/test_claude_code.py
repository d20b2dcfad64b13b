"""Claude Code's trees of lines, as an import and as the SDK's store gets them."""

import json
import random

import pytest

from agentstate import connect
from agentstate.formats import anthropic, claude_code
from agentstate.importing import import_file, import_paths

pytestmark = pytest.mark.anyio


class Transcript:
    """Each line continues the last one that has a uuid, unless it names a parent."""

    def __init__(self, **common):
        self.lines, self._common, self._last = [], {"sessionId": "s", "isSidechain": False} | common, None

    def add(self, type, parent="last", **fields):
        uuid, second = f"u{len(self.lines)}{self._common.get('agentId', '')}", len(self.lines)
        line = {"type": type, "uuid": uuid, "parentUuid": self._last if parent == "last" else parent}
        self.lines.append(self._common | line | {"timestamp": f"2026-03-01T10:00:{second:02}Z"} | fields)
        self._last = uuid
        return uuid

    def user(self, content, **fields):
        return self.add("user", message={"role": "user", "content": content}, **fields)

    def block(self, response, block, tokens=1, **fields):
        block = {"type": "text", "text": block} if isinstance(block, str) else block
        message = {"id": response, "type": "message", "role": "assistant", "model": "m", "content": [block]}
        usage = {"input_tokens": 10, "output_tokens": tokens}
        return self.add("assistant", message=message | {"stop_reason": "tool_use", "usage": usage}, **fields)

    def call(self, response, id, **fields):
        return self.block(response, {"type": "tool_use", "id": id, "name": "ls", "input": {}}, **fields)

    def result(self, id, **fields):
        return self.user([{"type": "tool_result", "tool_use_id": id, "content": f"of {id}"}], **fields)

    def queue(self, operation, **fields):
        self.lines.append({"type": "queue-operation", "operation": operation, "sessionId": "s"} | fields)

    def write(self, path):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("".join(json.dumps(line) + "\n" for line in self.lines))
        return path


def eventful():
    """Parallel calls, text typed in mid-turn, a compaction, an error and two rewinds."""
    t = Transcript()
    t.user("Caveat: a local command.", isMeta=True)
    t.user("<command-name>/clear</command-name>")
    t.user("Tidy up.")
    t.block("r1", "Looking.")
    first, second = t.call("r1", "a"), t.call("r1", "b", tokens=7)
    t.queue("enqueue", content="Spare the logs.")
    t.result("a", parent=first)
    t.result("b", parent=second)
    t.queue("remove")
    done = t.block("r2", "Done.")
    t.user("Abandoned.")
    t.block("r3", "Never mind.")
    t.user("Go on.", parent=done)
    t.block("r4", "Going.")
    t.add("system", parent=None, subtype="compact_boundary")
    summary = t.user("It was tidied.", isCompactSummary=True)
    t.user("Also abandoned.")
    t.user("Once more.", parent=summary)
    t.block("r5", "API Error: 500", isApiErrorMessage=True)
    t.user("Retry.")
    return t


SAID = [
    "Tidy up.",
    "Looking.",
    "of a",
    "of b",
    "Spare the logs.",
    "Done.",
    "Go on.",
    "Going.",
    "Once more.",
    "Retry.",
]


async def texts(session):
    return [each.text for each in await session.messages()]


async def sent(session):
    turns = anthropic.to_request(await session.context())["messages"]
    return [block["text"] for turn in turns for block in anthropic_blocks(turn["content"])]


def anthropic_blocks(content):
    return [{"text": content}] if isinstance(content, str) else content


@pytest.fixture
def store():
    return connect("memory://")


async def imported(store, transcript, tmp_path, **options):
    result = await import_file(store, transcript.write(tmp_path / "s.jsonl"), **options)
    return store.session(result.sessions[0].id)


async def test_the_history_is_the_chain_and_the_log_keeps_every_line(store, tmp_path):
    session = await imported(store, transcript := eventful(), tmp_path)
    assert (await texts(session))[1:] == SAID
    assert await sent(session) == ["It was tidied.", "Once more.", "Retry."]
    assert claude_code.encode(await session.entries()) == transcript.lines
    response = (await session.messages())[2]
    assert ([call.id for call in response.tool_calls], response.usage.output_tokens) == (["a", "b"], 7)
    assert ((await session.meta()).title, len(await store.search("Looking"))) == ("Tidy up.", 1)


async def test_a_rewind_to_before_a_compaction_undoes_it(store, tmp_path):
    (transcript := eventful()).user("From the start.", parent="u2")
    assert (await sent(await imported(store, transcript, tmp_path)))[1:] == ["Tidy up.", "From the start."]


@pytest.mark.parametrize(
    ("events", "expected"),
    [
        ("enqueue remove", ["Wait."]),
        ("enqueue remove attach", ["Wait."]),
        ("enqueue attach remove", ["Wait."]),
        ("attach", ["Wait."]),
        ("enqueue dequeue line", ["Wait."]),
        ("enqueue popAll", []),
    ],
)
async def test_text_typed_in_mid_turn_follows_the_results_once(store, tmp_path, events, expected):
    (t := Transcript()).user("Go.")
    t.call("r1", "a")
    for event in events.split():
        if event == "attach":
            t.add("attachment", attachment={"type": "queued_command", "prompt": "Wait."})
        elif event != "line":
            t.queue(event, **{"content": "Wait."} if event == "enqueue" else {})
    t.result("a")
    if "line" in events:
        t.user("Wait.")
    assert await texts(await imported(store, t, tmp_path)) == ["Go.", "", "of a", *expected]


async def test_a_broken_chain_starts_the_view_anew_unless_a_line_is_damaged(store, tmp_path):
    (t := Transcript()).user("One.")
    t.user("Two.", parent="lost")
    session = await imported(store, t, tmp_path)
    assert (await texts(session), await sent(session)) == (["One.", "Two."], ["Two."])
    t.lines.insert(1, "damaged")
    await store.delete(session.id)
    assert await sent(await imported(store, t, tmp_path)) == ["One.", "Two."]


async def test_a_projects_folder(store, tmp_path):
    main = eventful()
    main.lines.insert(0, {"type": "summary", "summary": "Another session's", "leafUuid": "elsewhere"})
    main.user("Inline task.", parent=None, isSidechain=True)
    main.write(tmp_path / "s.jsonl")
    for name, path in (("x", "agent-x.jsonl"), ("y", "s/subagents/agent-y.jsonl")):
        (child := Transcript(isSidechain=True, agentId=name)).user(f"Task {name}.")
        child.write(tmp_path / path)
    (tmp_path / "empty.jsonl").touch()
    (tmp_path / "sessions-index.json").write_text('{"version": 1, "entries": []}')
    (tmp_path / "titles.jsonl").write_text(json.dumps(main.lines[0]))
    results = await import_paths(store, tmp_path)
    assert [each.error for each in results] == [None] * 6
    metas = {meta.title: meta for meta in await store.list()}
    parent = metas.pop("Tidy up.")
    assert {title: meta.parent_id for title, meta in metas.items()} == dict.fromkeys(
        ["Task x.", "Task y.", "Inline task."], parent.id
    )
    assert (await texts(store.session(parent.id)))[1:] == SAID


async def test_an_update_after_every_line_ends_as_one_import_would(store, tmp_path):
    whole, part = eventful(), Transcript()
    part.lines = whole.lines[:2]
    for line in whole.lines[2:]:
        part.lines.append(line)
        session = await imported(store, part, tmp_path, update=True)
    assert [meta.id for meta in await store.list()] == [session.id]
    assert claude_code.encode(await session.entries()) == whole.lines
    assert (await texts(session))[1:] == SAID
    assert await sent(session) == ["It was tidied.", "Once more.", "Retry."]
    assert (await session.usage()).output_tokens == 7 + 3


@pytest.mark.parametrize("seed", range(4))
async def test_the_sdks_store_follows_the_chain_however_the_lines_are_batched(store, seed):
    from agentstate.integrations.claude import AgentStateTranscripts

    key, lines, rng = {"project_key": "p", "session_id": "s"}, eventful().lines, random.Random(seed)
    writers, left = [AgentStateTranscripts(store) for _ in range(2)], [*lines]
    while left:
        size = rng.randint(1, 1 + 3 * seed)
        await rng.choice(writers).append(key, left[:size])
        del left[:size]
    session = store.session(writers[0].session_id(key))
    assert await writers[0].load(key) == lines
    assert [*filter(None, await texts(session))][1:] == SAID
    assert await sent(session) == ["It was tidied.", "Once more.", "Retry."]
    assert (await session.usage()).output_tokens == 7 + 3
    _, response, *_ = anthropic.to_request(await session.messages())["messages"]
    assert [block["type"] for block in response["content"]] == ["text", "tool_use", "tool_use"]
