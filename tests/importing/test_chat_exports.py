"""The exports of ChatGPT and Claude.ai, also as zips, the Vercel AI SDK's messages, and ShareGPT."""

import copy
import json
import random
import struct
import tracemalloc
import zipfile
from datetime import UTC, datetime

import pytest

from agentstate import File, FormatError, Image, InvalidValue, Message, Text, Thinking, ToolCall, connect
from agentstate.formats import anthropic, bedrock, gemini, openai_chat, openai_responses
from agentstate.importing import import_file, import_paths

pytestmark = pytest.mark.anyio

START = 1_700_000_000
PNG = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="


@pytest.fixture
def bring(tmp_path):
    """Imports a value into a new store, and gives the sessions and the notes."""

    async def bring(value, lines=False):
        path, store = tmp_path / "chats.json", connect("memory://")
        path.write_text("\n".join(map(json.dumps, value if lines else [value])))
        result = await import_file(store, path)
        bring.store = store
        return [store.session(each.id) for each in result.sessions], result.skipped

    return bring


def outline(messages):
    """Each message as its role and parts, with calls and results by the name of their tool."""

    def short(part):
        if isinstance(part, Text | Thinking):
            return part.text if isinstance(part, Text) else f"({part.text})"
        if isinstance(part, Image | File):
            return getattr(part, "filename", "image")
        if isinstance(part, ToolCall):
            return part.name, part.arguments
        return part.name, "!" * part.is_error + part.text

    return [(message.role, *map(short, message.parts)) for message in messages]


def repairs(messages):
    """The kinds of repair that any provider needs, other than to leave out reasoning."""
    found = []
    for format in (anthropic, bedrock, gemini, openai_chat, openai_responses):
        format.to_request([*messages, Message.user("Go on.")], on_repair=found.append)
    return {repair.kind for repair in found} - {"reasoning"}


def said(role, content, name=None, to="all", **metadata):
    content = {"content_type": "text", "parts": [content]} if isinstance(content, str) else content
    return {"author": {"role": role, "name": name}, "content": content, "recipient": to, "metadata": metadata}


def chatgpt(*messages, parents=None, tip=None, id="g1"):
    """Node 0 is the root. Each other is the child of the one before, unless `parents` says otherwise."""
    mapping = {"0": {"message": None, "parent": None}}
    for at, message in enumerate(messages, 1):
        parent = (parents or {}).get(at, at - 1)
        mapping[str(at)] = {"message": message | {"create_time": START + at}, "parent": str(parent)}
    tip = str(tip or len(messages))
    return {"id": id, "title": "Ferries", "create_time": START, "mapping": mapping, "current_node": tip}


def claude(*messages, id="c1"):
    return {"uuid": id, "name": "", "created_at": "2025-01-01T00:00:00Z", "chat_messages": [*messages]}


def sent(id, sender, *blocks, **more):
    content = [{"type": "text", "text": each} if isinstance(each, str) else each for each in blocks]
    at = f"2025-01-01T00:00:{id:02}.000000Z"
    return {"uuid": str(id), "sender": sender, "text": "", "content": content, "created_at": at} | more


async def test_chatgpt_with_tools_thoughts_and_instructions(bring):
    hidden = {"is_visually_hidden_from_conversation": True}
    thoughts = {"content_type": "thoughts", "thoughts": [{"summary": "Plan", "content": "Look it up."}]}
    record = chatgpt(
        said("system", "", **hidden),
        said("user", {"content_type": "user_editable_context", "user_instructions": "Be brief."}, **hidden),
        said("user", "When is the ferry?"),
        said("assistant", thoughts),
        said("assistant", {"content_type": "reasoning_recap", "content": "Thought for 2 seconds"}),
        said("assistant", {"content_type": "code", "text": 'search("ferry")'}, to="browser"),
        said("assistant", ""),
        said("tool", {"content_type": "tether_browsing_display", "result": "Two pages"}, "browser"),
        said("tool", {"content_type": "tether_quote", "title": "Times", "text": "At 9"}, "browser"),
        said("assistant", '{"q": "tides"}', to="web"),
        said("assistant", {"content_type": "code", "text": "1/0"}, to="python"),
        said("assistant", "Working."),
        said("tool", {"content_type": "system_error", "text": "Division by zero"}, "python"),
        said("tool", "The file's text", "myfiles_browser"),
        said("assistant", "At 9.", model_slug="gpt-5"),
    )
    (session,), notes = await bring([record])
    messages = await session.messages()
    assert outline(messages) == [
        ("system", "Be brief."),
        ("user", "When is the ferry?"),
        ("assistant", "(Plan\n\nLook it up.)", ("browser", {"input": 'search("ferry")'})),
        ("tool", ("browser", "Two pages\nTimes\nAt 9")),
        ("assistant", ("web", {"q": "tides"})),
        ("tool", ("web", "")),
        ("assistant", ("python", {"code": "1/0"}), "Working."),
        ("tool", ("python", "!Division by zero")),
        ("assistant", ("myfiles_browser", {})),
        ("tool", ("myfiles_browser", "The file's text")),
        ("assistant", "At 9."),
    ]
    assert (messages[-1].model, messages[-1].timestamp) == ("gpt-5", datetime.fromtimestamp(START + 15, UTC))
    meta = (await bring.store.load(session.id)).meta
    assert (meta.title, meta.created_at.timestamp(), notes) == ("Ferries", START, [])
    assert not repairs(messages)


async def test_chatgpt_uploads_are_not_passed_off_as_addresses(bring):
    parts = [
        {"content_type": "image_asset_pointer", "asset_pointer": "file-service://file-1"},
        {"content_type": "audio_transcription", "text": "What is this?"},
        {"content_type": "hologram"},
    ]
    files = [{"id": "file-1", "name": "a.png"}, {"id": "file-2", "name": "b.pdf"}]
    record = chatgpt(said("user", {"content_type": "multimodal_text", "parts": parts}, attachments=files))
    (session,), notes = await bring(record)
    messages = await session.messages()
    assert outline(messages) == [("user", "image", "What is this?", "b.pdf")]
    assert notes == ["left out unreadable content of the type 'hologram' (1 time)"]
    assert "file-1" not in json.dumps(openai_responses.to_request(messages))


@pytest.mark.parametrize("seed", range(15))
async def test_any_tree_keeps_every_branch_and_grows_at_its_end(bring, seed):
    rng, parents, depth = random.Random(seed), {}, {0: 0}
    for at in range(1, 21):
        parents[at] = rng.choice([at - 1, rng.randrange(at)])
        depth[at] = depth[parents[at]] + 1
    messages = [said("user" if depth[at] % 2 else "assistant", str(at)) for at in parents]
    (early,), _ = await bring(chatgpt(*messages[:12], parents=parents))
    first = await early.entries()
    path = [rng.randint(1, 20)]
    record = chatgpt(*messages, parents=parents, tip=path[0])
    record["mapping"] = dict(rng.sample([*record["mapping"].items()], 21))
    (session,), _ = await bring(record)
    while parents[path[0]]:
        path.insert(0, parents[path[0]])
    log = await session.entries()
    assert [int(message.text) for message in await session.messages()] == path
    assert [int(entry.text) for entry in log if isinstance(entry, Message)] == [*parents]
    assert log[: len(first)] == first


async def test_a_long_chain_a_cycle_and_empty_conversations(bring):
    long = chatgpt(*(said(role, "x") for role in ["user", "assistant"] * 800))
    cycle = chatgpt(said("user", "a"), said("assistant", "b"), parents={1: 2})
    (session,), notes = await bring([long, cycle, chatgpt(), chatgpt(said("system", "Rules"))])
    assert len(await session.messages()) == 1600
    assert notes == [
        "conversation 2: some of its messages are their own ancestors",
        "skipped 2 empty conversations",
    ]


async def test_claude_ai_with_blocks_attachments_and_an_edit(bring):
    root = "00000000-0000-4000-8000-000000000000"
    attachments = [{"file_name": "times.txt", "extracted_content": "9:00"}]
    reply = sent(
        4,
        "assistant",
        {"type": "thinking", "thinking": "Search."},
        {"type": "tool_use", "id": None, "name": "web_search", "input": {"query": "ferry"}},
        {"type": "tool_result", "content": [{"type": "knowledge", "title": "Times", "text": "At 9"}]},
        {"type": "token_budget"},
        {"type": "tool_use", "id": "t2", "name": "repl", "input": {}},
        {"type": "tool_result", "tool_use_id": "t2", "content": "No", "is_error": True},
        "At 9.",
        text="This block is not supported on your current device yet.",
    )
    injected = {"type": "injected_prompt_block", "prompt": "Memory"}
    record = claude(
        sent(1, "human", "Bus?", parent_message_uuid=root),
        sent(2, "assistant", text="No bus.", parent_message_uuid="1"),
        sent(3, "human", injected, "Ferry?", parent_message_uuid=root, attachments=attachments),
        reply,
    )
    (session,), notes = await bring([record])
    messages = await session.messages()
    assert outline(messages) == [
        ("system", "Memory"),
        ("user", "Ferry?", "[Attachment: times.txt]\n9:00"),
        ("assistant", "(Search.)", ("web_search", {"query": "ferry"})),
        ("tool", ("web_search", "Times\nAt 9")),
        ("assistant", ("repl", {})),
        ("tool", ("repl", "!No")),
        ("assistant", "At 9."),
    ]
    assert not notes and not repairs(messages)
    assert [entry.text for entry in (await session.entries())[:2]] == ["Bus?", "No bus."]
    (chosen,), _ = await bring(record | {"current_leaf_message_uuid": "2"})
    assert outline(await chosen.messages()) == [("user", "Bus?"), ("assistant", "No bus.")]


def zipped(path, members, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(path, "w", method) as archive:
        for name, value in members.items():
            archive.writestr(name, value if isinstance(value, bytes) else json.dumps(value))
    return path


async def test_a_folder_of_zips_and_an_unpacked_export(tmp_path):
    one, two = (chatgpt(said("user", id), id=id) for id in "ab")
    others = {"user.json": {"email": "a@example.com"}, "a.png": b"\x89PNG", "shared_conversations.json": [{}]}
    zipped(
        tmp_path / "a.zip", {"x/conversations-001.json": [two], "x/conversations-000.json": [one]} | others
    )
    zipped(tmp_path / "b.zip", {"conversations.json": [claude(sent(1, "human", "c"))], "users.json": []})
    zipped(tmp_path / "c.zip", others)
    (tmp_path / "conversations.json").write_text(json.dumps([one | {"is_archived": True}]))
    (tmp_path / "user.json").write_text('{"email": "a@example.com"}')
    results = await import_paths(connect("memory://"), tmp_path)
    assert [([(s.format, s.created) for s in r.sessions], len(r.skipped), r.error) for r in results] == [
        ([("chatgpt", True)] * 2, 0, None),
        ([("claude_ai", True)], 0, None),
        ([], 1, None),
        ([("chatgpt", False)], 0, None),
        ([], 1, None),
    ]
    assert len([*tmp_path.rglob("*")]) == 5


@pytest.fixture(scope="module")
def bomb(tmp_path_factory):
    path = tmp_path_factory.mktemp("zip") / "bomb.zip"
    return zipped(path, {"conversations.json": b" " * 40_000_000}).read_bytes()


@pytest.mark.parametrize(("stated", "cause"), [(None, "zip bomb"), (2**31, "limit of 1 GiB"), (9, "damaged")])
async def test_a_bomb_is_refused_without_being_unpacked(tmp_path, bomb, stated, cause):
    data, path = bytearray(bomb), tmp_path / "export.zip"
    if stated:
        struct.pack_into("<I", data, data.rindex(b"PK\1\2") + 24, stated)
    path.write_bytes(data)
    tracemalloc.start()
    try:
        with pytest.raises(InvalidValue, match=cause):
            await import_file(connect("memory://"), path)
        assert tracemalloc.get_traced_memory()[1] < 10_000_000
    finally:
        tracemalloc.stop()


async def test_other_zips_are_refused_with_the_cause(tmp_path):
    cut = tmp_path / "cut.zip"
    cut.write_bytes(zipped(cut, {"conversations.json": []}).read_bytes()[:-30])
    for path, cause in {
        cut: "damaged or cut short",
        zipped(tmp_path / "a.zip", {"a.json": []}): "no conversations.json",
        zipped(tmp_path / "b.zip", {"conversations.json": []}, zipfile.ZIP_BZIP2): "not packed with Deflate",
        zipped(tmp_path / "c.zip", {"conversations.json": b"[{"}): "'conversations.json': line 1",
    }.items():
        with pytest.raises(FormatError, match=cause):
            await import_file(connect("memory://"), path)


def text(words):
    return {"type": "text", "text": words}


ASK = {"id": "1", "role": " User ", "parts": [text("Ferry?")]}
STEP = {"type": "step-start"}
CALL = {"toolCallId": "c", "toolName": "times"}
INVOCATION = CALL | {"state": "result", "args": {"quay": 2}, "result": {"at": 9}}
TOOL = {"type": "tool-times", "toolCallId": "c", "input": {"quay": 2}}
REPLIES = {
    "ui 5": [
        {"parts": [STEP, TOOL | {"state": "output-available", "output": {"at": 9}}, STEP, text("At 9.")]}
    ],
    "ui 4": [
        {
            "content": "At 9.",
            "parts": [{"type": "tool-invocation", "toolInvocation": INVOCATION}, text("At 9.")],
        }
    ],
    "ui 4 without parts": [{"content": "At 9.", "toolInvocations": [INVOCATION]}],
    "model": [
        {"content": [CALL | {"type": "tool-call", "input": {"quay": 2}}]},
        {
            "role": "tool",
            "content": [CALL | {"type": "tool-result", "output": {"type": "json", "value": {"at": 9}}}],
        },
        {"content": "At 9."},
    ],
    "core": [
        {"content": [CALL | {"type": "tool-call", "args": {"quay": 2}}]},
        {"role": "tool", "content": [CALL | {"type": "tool-result", "result": {"at": 9}}]},
        {"content": [text("At 9.")]},
    ],
}
EXCHANGE = [
    ("user", "Ferry?"),
    ("assistant", ("times", {"quay": 2})),
    ("tool", ("times", '{"at":9}')),
    ("assistant", "At 9."),
]


@pytest.mark.parametrize("version", REPLIES)
async def test_vercel_in_each_version_and_wrapper(bring, version):
    ask = ASK if version.startswith("ui") else {"role": "user", "content": "Ferry?"}
    chat = [ask, *({"role": "assistant"} | each for each in REPLIES[version])]
    wrapper = {"chats": [{"id": id, "messages": chat} for id in "ab"], "memories": []}
    tables = [([row | {key: id} for row in chat for id in "ab"], True, 2) for key in ("chatId", "thread_id")]
    for value, lines, count in [(chat, False, 1), (chat, True, 1), (wrapper, False, 2), *tables]:
        sessions, notes = await bring(value, lines)
        assert [outline(await each.messages()) for each in sessions] == [EXCHANGE] * count
        assert not notes and not repairs(await sessions[0].messages())


async def test_vercel_states_reasoning_files_and_usage(bring):
    source = {"type": "source-url", "url": "https://example.com"}
    picture = {"type": "file", "mediaType": "image/png", "url": f"data:image/png;base64,{PNG}"}
    parts = [
        {"type": "reasoning", "text": "Hm", "providerMetadata": {"anthropic": {"signature": "s"}}},
        TOOL | {"state": "output-error", "errorText": "Down"},
        {"type": "dynamic-tool", "toolName": "pay", "toolCallId": "d", "state": "output-denied"},
        TOOL | {"toolCallId": "e", "state": "input-streaming"},
        STEP,
        source,
        text("Sorry."),
    ]
    metadata = {"model": "m", "usage": {"inputTokens": "25", "outputTokens": 5.0, "cachedInputTokens": 5}}
    reply = {"role": "assistant", "parts": parts, "metadata": metadata, "createdAt": START * 1000}
    (session,), notes = await bring([ASK | {"parts": [picture]}, reply, {"role": "assistant", "parts": []}])
    ask, calls, *_, last = messages = await session.messages()
    assert outline(messages)[1:] == [
        ("assistant", "(Hm)", ("times", {"quay": 2}), ("pay", {})),
        ("tool", ("times", "!Down")),
        ("tool", ("pay", "!Tool call execution denied.")),
        ("assistant", "Sorry."),
    ]
    assert ask.parts == [Image(data=PNG, media_type="image/png")]
    assert calls.parts[0] == Thinking("Hm", "s", "anthropic")
    assert (last.model, last.usage.input_tokens, last.usage.total_tokens) == ("m", 20, 30)
    assert (last.metadata["parts"], last.timestamp.timestamp()) == ([source], START)
    assert notes == ["left out a call that was still being written (1 time)"]
    assert not repairs(messages)


@pytest.mark.parametrize("count", [float("nan"), "n/a"])
async def test_an_unreadable_count_costs_only_the_usage(bring, count):
    reply = {"role": "assistant", "parts": [text("At 9.")], "metadata": {"usage": {"inputTokens": count}}}
    (session,), _ = await bring([ASK, reply])
    assert [(each.text, each.usage) for each in await session.messages()][1:] == [("At 9.", None)]


async def test_a_vercel_call_that_waits_for_approval_is_pending(bring):
    (session,), _ = await bring(
        [ASK, {"role": "assistant", "parts": [TOOL | {"state": "approval-requested"}]}]
    )
    (waiting,) = await bring.store.pending()
    assert (waiting.session_id, waiting.status) == (session.id, "needs_approval")


def turns(*pairs):
    return [{"from": role, "value": value} for role, value in pairs]


TIMES = '{"name": "times", "arguments": {"quay": 2}}'
SHARED = {
    "llama-factory": turns(
        ("human", "Ferry?"), ("function_call", TIMES), ("observation", '{"at":9}'), ("gpt", "At 9.")
    ),
    "hermes": turns(
        ("User", "Ferry?"),
        ("assistant", f"<tool_call>\n{TIMES}\n</tool_call>"),
        ("tool", '<tool_response>\n{"at":9}\n</tool_response>'),
        (" chatgpt ", "At 9."),
    ),
}


@pytest.mark.parametrize("dialect", SHARED)
@pytest.mark.parametrize("lines", [False, True])
async def test_sharegpt(bring, dialect, lines):
    record = {"conversations": SHARED[dialect], "system": "Be brief.", "tools": "[]"}
    bad = {"conversations": turns(("human", "Hi"), ("narrator", "Later"))}
    (session,), notes = await bring([record, bad, {"conversations": []}], lines)
    messages = await session.messages()
    assert outline(messages) == [("system", "Be brief."), *EXCHANGE]
    assert (await session.entries())[0].data == {"tools": "[]"}
    assert "conversations[1].from must be a role" in notes[0] and notes[1:] == [
        "skipped 1 empty conversation"
    ]
    assert not repairs(messages)


@pytest.mark.parametrize(("observed", "results"), [("[1, 2]", ["1", "2"]), ("Both", ["Both", ""])])
async def test_sharegpt_parallel_calls_and_a_preference_pair(bring, observed, results):
    chosen, rejected = turns(("gpt", "At 9."), ("gpt", "No idea."))
    calls = f"<think>Both.</think>[{TIMES}, {TIMES}]"
    history = turns(("human", "Ferry?"), ("function_call", calls), ("observation", observed))
    (session,), _ = await bring({"conversations": history, "chosen": chosen, "rejected": rejected})
    messages = await session.messages()
    assert [message.text for message in messages] == ["Ferry?", "", *results, "At 9."]
    assert messages[1].parts[0] == Thinking("Both.")
    assert (await session.entries())[-3].text == "No idea."
    assert not repairs(messages)


async def test_a_value_of_the_wrong_type_anywhere_is_read_or_named(bring):
    samples = [
        chatgpt(said("user", "a", attachments=[{"name": "n"}]), said("assistant", "b", to="web")),
        claude(sent(1, "human", "a", files=[{}]), sent(2, "assistant", {"type": "tool_use", "name": "f"})),
        [ASK, {"role": "assistant"} | REPLIES["ui 4"][0], *REPLIES["model"][1:2]],
        {"conversations": SHARED["hermes"]},
    ]
    rng, outcomes = random.Random(0), set()
    for _ in range(200):
        sample = inner = copy.deepcopy(rng.choice(samples))
        while True:
            key = rng.choice([*inner] if isinstance(inner, dict) else range(len(inner)))
            if not (inner[key] and isinstance(inner[key], dict | list)) or rng.random() < 0.2:
                break
            inner = inner[key]
        inner[key] = rng.choice([None, 7, "x", [], [7], {}, {"a": []}])
        try:
            sessions, _ = await bring(sample)
        except FormatError:
            outcomes.add("named")
        else:
            outcomes.update(["read"] * len(sessions))
    assert outcomes == {"read", "named"}
