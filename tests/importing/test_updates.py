"""Importing a conversation again after it has grown."""

import base64
import json
import random

import anyio
import msgspec
import pytest

from agentstate import Compaction, Message, Redactor, connect
from agentstate.importing import import_file, import_paths
from tests.importing.test_claude_code import Transcript

pytestmark = pytest.mark.anyio


def chat(*texts):
    return [{"role": "assistant" if at % 2 else "user", "content": text} for at, text in enumerate(texts)]


@pytest.fixture
def bring(store, tmp_path):
    async def bring(*values, update=True):
        (tmp_path / "chat.jsonl").write_text("\n".join(map(json.dumps, values)))
        return await import_file(store, tmp_path / "chat.jsonl", update=update)

    return bring


async def said(store):
    return sorted([[m.text for m in await store.session(meta.id).messages()] for meta in await store.list()])


async def test_a_list_that_has_grown_is_added_to_only_when_asked(store, bring):
    [first] = (await bring({"model": "m", "messages": chat("a", "b")})).sessions
    await store.session(first.id).checkpoint("mine")
    [second] = (await bring({"model": "m", "messages": chat("a", "b", "c")})).sessions
    assert (second.id, second.created, second.updated) == (first.id, False, True)
    for again in (chat("a", "b", "c"), chat("a")):
        [same] = (await bring({"model": "m", "messages": again})).sessions
        assert (same.id, same.updated) == (first.id, False)
    kinds = [entry.entry_type for entry in await store.session(first.id).entries()]
    assert kinds == ["message", "message", "custom", "checkpoint", "message"]
    await bring(chat("a", "b", "c", "d"), update=False)
    assert await said(store) == [["a", "b", "c"], ["a", "b", "c", "d"]]


async def test_conversations_that_begin_alike_stay_apart(store, bring):
    await bring(chat("a", "b"), chat("a", "x"), chat("a", "b", "c"))
    await bring(chat("a", "b"), chat("a", "x", "y"), chat("a", "b", "c"), chat("a", "z"))
    assert await said(store) == [["a", "b"], ["a", "b", "c"], ["a", "x", "y"], ["a", "z"]]


async def test_a_session_that_went_on_here_is_left_alone(store, bring):
    (t := Transcript()).user("a")
    [first] = (await bring(*t.lines)).sessions
    await store.session(first.id).append(Message.assistant("here"))
    t.block("r", "there")
    result = await bring(*t.lines)
    assert result.skipped == [f"{first.id} is not updated, since its last turns are not the file's"]
    assert await said(store) == [["a", "here"], ["a", "there"]]


async def everything(store):
    return repr([msgspec.to_builtins(await store.load(meta.id)) for meta in await store.list()])


def gemini(*messages):
    records = [
        {"id": f"m{at}", "timestamp": f"2026-03-01T10:00:0{at}Z"} | each for at, each in enumerate(messages)
    ]
    return {"sessionId": "g", "projectHash": "p", "messages": records}


def tree(parents, tip):
    """A ChatGPT export whose message number `n` follows `parents[n]`, and says its number."""
    nodes, depths = {}, {None: -1}
    for at, parent in enumerate(parents):
        depths[at] = depths[parent] + 1
        message = {
            "author": {"role": "assistant" if depths[at] % 2 else "user"},
            "create_time": 1.7e9 + at,
            "content": {"content_type": "text", "parts": [f"turn {at}"]},
        }
        nodes[str(at)] = {"parent": None if parent is None else str(parent), "message": message}
    return [{"id": "c", "title": "Tree", "mapping": nodes, "current_node": str(tip)}]


@pytest.mark.parametrize("seed", range(3))
async def test_a_tree_that_grows_and_changes_branch_keeps_each_turn_once_and_the_labels(seed, tmp_path):
    draw, parents, store = random.Random(seed), [None], connect("memory://")
    for step in range(25):
        for _ in range(draw.randrange(3)):
            parents.append(draw.randrange(len(parents)))
        path = [draw.choice([at for at in range(len(parents)) if at not in parents])]
        (tmp_path / "c.json").write_text(json.dumps(tree(parents, path[0])))
        session = store.session((await import_file(store, tmp_path / "c.json", update=True)).sessions[0].id)
        while (parent := parents[path[0]]) is not None:
            path.insert(0, parent)
        assert await said(store) == [[f"turn {at}" for at in path]]
        assert sum(isinstance(each, Message) for each in await session.entries()) == len(parents)
        assert sorted(int(each.text) for each in await session.labels()) == [*range(step)]
        assert await session.load_state() == (step - 1 if step else None)
        await session.label(str(step), target=0)
        await session.save_state(step)


async def test_a_reply_that_has_grown_keeps_its_label_and_counts_once(store, bring):
    prompt, reply = {"type": "user", "content": "Look."}, {"type": "gemini", "content": "Looking."}
    tokens, call = {"input": 10, "output": 2}, {"id": "c", "name": "ls", "args": {}, "result": "a b"}
    session = store.session((await bring(gemini(prompt, reply))).sessions[0].id)
    await session.label("good", target=1)
    for grown in (reply | {"tokens": tokens}, reply | {"tokens": tokens, "toolCalls": [call]}):
        assert (await bring(gemini(prompt, grown))).sessions[0].updated
        usage = await store.usage()
        assert (usage.requests, usage.input_tokens) == (1, 10)
    [label], messages = await session.labels(), await session.messages()
    assert (label.target, len(messages)) == (messages[1].position, 3)
    assert not (await bring(gemini(prompt, reply))).sessions[0].updated


async def test_a_compaction_made_here_stays(store, bring):
    session = store.session((await bring(chat("a", "b", "c"))).sessions[0].id)
    await session.append(Compaction("Earlier.", 0, 2))
    assert (await bring(chat("a", "b", "c", "d"))).sessions[0].updated
    view = [each.text for each in await session.context()]
    assert view[:3] == ["Earlier.", "c", "d"]


async def test_the_title_follows_the_file_until_it_is_changed_here(store, bring):
    (t := Transcript()).user("<command-name>/clear</command-name>")
    session = store.session((await bring(*t.lines)).sessions[0].id)
    t.user("Tidy up.")
    await bring(*t.lines)
    assert [meta.title for meta in await store.list()] == ["Tidy up."]
    await session.update(title="Mine")
    await bring(*t.lines, {"type": "custom-title", "customTitle": "Theirs", "sessionId": "s"})
    assert [meta.title for meta in await store.list()] == ["Mine"]


async def test_a_session_with_no_id_is_found_after_it_is_renamed(store, bring):
    await store.session((await bring(chat("a"))).sessions[0].id).update(title="Mine")
    await bring(chat("a", "b"))
    assert await said(store) == [["a", "b"]]


async def test_data_sets_that_number_their_records_alike_stay_apart(store, tmp_path):
    for topic in ("tax", "cake"):
        turns = [{"from": "system", "value": "Help."}, {"from": "human", "value": topic}]
        (tmp_path / f"{topic}.json").write_text(json.dumps([{"id": "identity_0", "conversations": turns}]))
        await import_file(store, tmp_path / f"{topic}.json", update=True)
    assert await said(store) == [["Help.", "cake"], ["Help.", "tax"]]


async def test_imports_at_once_add_it_once(store, bring, tmp_path):
    await bring(chat("a"))
    (tmp_path / "chat.jsonl").write_text(json.dumps(chat("a", "b")))
    async with anyio.create_task_group() as tasks:
        for _ in range(4):
            tasks.start_soon(lambda: import_file(store, tmp_path / "chat.jsonl", update=True))
    assert await said(store) == [["a", "b"]]


@pytest.mark.parametrize("secret", ["hunter2", "hunter2 b hunter3", 'hunter2\n"x"', "hunter" * 12])
@pytest.mark.parametrize("shape", ["{}", "It is {}", "{} or {}, I think"])
@pytest.mark.parametrize("here", ["nothing", "append", "rewind"])
async def test_what_was_redacted_stays_so(secret, shape, here, tmp_path):
    store, file, text = connect("memory://"), tmp_path / "chat.json", shape.replace("{}", secret)
    file.write_text(json.dumps(chat(text, "b", text, "d")))
    session = store.session((await import_file(store, file)).sessions[0].id)
    await store.redact(secret)
    if here == "append":
        await session.append(Message.user("Mine."))
    elif here == "rewind":
        await session.rewind(0)
    file.write_text(json.dumps(chat(text, "b", text, "d", "e", f"Again: {secret}")))
    [grown] = (await import_file(store, file, update=True)).sessions
    assert (grown.id == session.id) is (here == "nothing")
    hidden = shape.replace("{}", "[redacted]")
    assert [hidden, "b", hidden, "d", "e", "Again: [redacted]"] in await said(store)
    assert "hunter" not in await everything(store)


@pytest.mark.parametrize("secret", ['hunter"2', "hunter/é", "12345678"])
async def test_a_secret_that_was_only_in_json_stays_out(store, bring, secret):
    result = json.dumps({"key": int(secret) if secret.isdigit() else secret, "path": "a/b"}).replace(
        "/", "\\/"
    )
    [first] = (await bring(chat("a", result))).sessions
    await store.redact(secret)
    [grown] = (await bring(chat("a", result, f"It is {secret}."))).sessions
    assert (grown.id, (await said(store))[0][-1]) == (first.id, "It is [redacted].")


async def test_secrets_that_touch_stay_out_and_hide_nothing_else(store, bring):
    await bring(chat("a", "It is qwertyxkcd."))
    await store.redact(Redactor(["qwerty", "xkcd"]))
    await bring(chat("a", "It is qwertyxkcd.", "Quite: qwertyxkcd, quietly."))
    assert await said(store) == [["a", "It is [redacted].", "Quite: [redacted], quietly."]]


async def test_a_secret_stays_out_of_a_transcript_with_rewinds_and_reasoning(store, bring):
    first = (t := Transcript()).user("It is hunter2.")
    t.block("r1", "Abandoned.")
    t.block("r2", {"type": "thinking", "thinking": "Hm.", "signature": "c2ln"}, parent=first)
    t.block("r2", "Noted.")
    await bring(*t.lines)
    await store.redact("hunter2")
    t.user("Use hunter2.")
    await bring(*t.lines)
    assert await said(store) == [["It is [redacted].", "Noted.", "Use [redacted]."]]


async def test_a_secret_stays_out_of_a_new_subagent(store, tmp_path):
    (parent := Transcript()).user("It is hunter2.")
    await import_file(store, parent.write(tmp_path / "in/s.jsonl"))
    await store.redact("hunter2")
    parent.call("r", "task")
    parent.write(tmp_path / "in/s.jsonl")
    (child := Transcript(isSidechain=True, agentId="x")).user("Try hunter2.")
    child.write(tmp_path / "in/s/subagents/agent-x.jsonl")
    await import_paths(store, tmp_path / "in", update=True)
    assert ["Try [redacted]."] in await said(store)
    assert "hunter" not in await everything(store)


async def test_a_secret_stays_out_of_a_reply_that_goes_on(store, bring):
    (t := Transcript()).user("Log in.")
    t.block("r", {"type": "thinking", "thinking": "With hunter2.", "signature": "s"})
    t.block("r", {"type": "tool_use", "id": "a", "name": "login", "input": {"pin": 480213, "hunter2": 1}})
    await bring(*t.lines)
    await store.redact(Redactor(["hunter2", "480213"]))
    t.call("r", "b")
    t.result("a"), t.result("b")
    [grown] = (await bring(*t.lines)).sessions
    calls = (await store.session(grown.id).messages())[1].tool_calls
    assert grown.updated and [call.arguments for call in calls] == [
        {"pin": "[redacted]", "[redacted]": 1},
        {},
    ]
    assert "hunter2" not in await everything(store)


async def test_a_store_with_a_redactor_knows_its_sessions(tmp_path):
    secret = "hunter2" * 10  # Longer than a title.
    store = connect("memory://", redactor=Redactor([secret]))
    for count in (1, 2, 3):
        (tmp_path / "chat.json").write_text(json.dumps(chat(f"Use {secret}.", "b", secret)[:count]))
        await import_file(store, tmp_path / "chat.json", update=True)
    assert await said(store) == [["Use [redacted].", "b", "[redacted]"]]
    assert "hunter" not in await everything(store)


async def test_the_totals_of_a_trajectory_that_goes_on_count_once(store, bring):
    for steps in (1, 2):
        run = {
            "history": chat("Fix it.", "ls", "a b", "cat a")[: 2 * steps],
            "trajectory": [{"action": "ls", "execution_time": 0.25}] * steps,
            "info": {
                "model_stats": {"tokens_sent": 10 * steps, "tokens_received": 1, "instance_cost": steps}
            },
        }
        await bring(run)
    usage = await store.usage()
    assert (len(await store.list()), usage.input_tokens, usage.cost) == (1, 20, 2)


def vercel(*turns):
    """Its messages all have the time of the chat. A turn is a text or a part."""
    parts = [{"type": "text", "text": each} if isinstance(each, str) else each for each in turns]
    messages = [{"role": each["role"], "parts": [each["content"]]} for each in chat(*parts)]
    return {"id": "chat-0123456789", "createdAt": "2026-03-01T10:00:00Z", "messages": messages}


async def test_a_message_that_was_all_secret_hides_no_other_text(store, bring):
    await bring(vercel("Log in.", "Password?", "hunter2", "Done."))
    await store.redact("hunter2")
    await bring(vercel("Log in.", "Password?", "hunter2", "Done.", "Orders?", "Two."))
    assert await said(store) == [["Log in.", "Password?", "[redacted]", "Done.", "Orders?", "Two."]]


@pytest.mark.parametrize("other", [["Hi", "Yes?", "Paris", "Paris!"], ["Hi", "Password?", "Paris", "Paris!"]])
async def test_a_conversation_that_only_begins_alike_is_not_redacted(store, bring, other):
    await bring(chat("Hi", "Password?", "hunter2", "Done."))
    await store.redact("hunter2")
    await bring(chat(*other))
    assert other in await said(store)


async def test_a_secret_in_an_attached_file_stays_out(store, bring):
    def attached(text):
        url = f"data:text/plain;base64,{base64.b64encode(text.encode()).decode()}"
        return {"type": "file", "mediaType": "text/plain", "url": url}

    await bring(vercel(attached("The key is hunter2, for now.")))
    await store.redact("hunter2")
    [grown] = (await bring(vercel(attached("The key is hunter2, for now."), "So, hunter2."))).sessions
    assert grown.updated and await said(store) == [["", "So, [redacted]."]]
    assert len(await store.session(grown.id).entries()) == 2


async def test_conversations_that_differ_in_an_image_stay_apart(store, bring):
    for name in ("cat", "dog"):
        await bring(chat([{"type": "image_url", "image_url": {"url": f"https://example.com/{name}.png"}}]))
    assert len(await store.list()) == 2


async def test_a_label_stays_on_an_answer_that_was_replaced(store, bring):
    session = store.session((await bring(vercel("a", "b", "c", "Wrong."))).sessions[0].id)
    await session.label("bad", target=3)
    await bring(vercel("a", "b", "c", "Right."))
    assert await said(store) == [["a", "b", "c", "Right."]]
    assert [each.target for each in await session.labels()] == [3]


@pytest.mark.parametrize("waits_again", [False, True])
async def test_an_approval_that_the_program_has_used_is_no_longer_pending(store, bring, waits_again):
    def refund(id, **fields):
        return {"type": "tool-refund", "toolCallId": id, "input": {}, "state": "approval-requested"} | fields

    await bring(vercel("Refund.", refund("c1")))
    assert not (await bring(vercel("Refund.", refund("c1")))).sessions[0].updated
    assert [each.tool_call_id for each in await store.pending()] == ["c1"]
    done = refund("c1", state="output-available", output="Done.")
    await bring(vercel("Refund.", done, "Again.", refund("c2") if waits_again else "No."))
    assert [each.tool_call_id for each in await store.pending()] == ["c2"] * waits_again
    assert len(await store.list()) == 1 + waits_again


async def test_a_new_title_alone_is_an_update(store, bring):
    await bring(vercel("a") | {"title": "Old"})
    assert (await bring(vercel("a") | {"title": "New"})).sessions[0].updated
    assert [meta.title for meta in await store.list()] == ["New"]


async def test_an_update_that_was_cut_short_is_finished_by_the_next(store, bring):
    [first] = (await bring(vercel("a"))).sessions
    before = (await store.load(first.id)).meta.metadata
    await bring(vercel("a", "b"))
    await store.update(first.id, metadata=before)  # As after a kill between its two writes.
    await bring(vercel("a", "b"))
    await bring(vercel("a", "c"))
    assert await said(store) == [["a", "c"]]


async def test_files_with_one_name_and_title_are_each_read_once(tmp_path, monkeypatch):
    for number in range(20):
        (tmp_path / str(number)).mkdir()
        (tmp_path / str(number) / "chat.json").write_text(json.dumps(chat("Solve it.", str(number))))
    store, loads = connect("memory://"), []
    monkeypatch.setattr(store, "load", lambda *given, load=store.load: loads.append(given) or load(*given))
    await import_paths(store, tmp_path, update=True)
    assert (len(await store.list()), len(loads)) == (20, 19)
