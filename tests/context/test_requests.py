import copy
import json
import os

import pytest
from anthropic.types.beta import BetaMessageParam
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import TypeAdapter

from agentstate.context.turns import CONTINUE, FAILED, INTERRUPTED, OPENING
from agentstate.errors import InvalidValue
from agentstate.formats import anthropic, openai_chat, openai_responses
from agentstate.formats.registry import decode_any
from agentstate.records.entries import Message
from agentstate.records.parts import Image, Text, ToolCall, ToolResult
from tests.context.histories import (
    IDS,
    SIGNED,
    chat_calls,
    function_call,
    histories,
    malformed,
    numbered,
    reasoning,
    reply,
)
from tests.context.validators import blocks_of, check_all
from tests.formats.support import FORMATS, PNG, PNG_URL
from tests.formats.test_round_trip import wreck
from tests.formats.test_translate import REQUEST_TYPES, consumed

LONG = os.environ.get("AGENTSTATE_LONG_TESTS") == "1"
examples = settings(max_examples=1500 if LONG else 30)
ADAPTERS = {name: TypeAdapter(kind) for name, kind in REQUEST_TYPES.items()}
BETA = TypeAdapter(BetaMessageParam)
USER = {"role": "user", "content": "Go"}
ASK = Message.user("Go")


def items_of(request):
    return request.get("messages") or request["input"]


def check_types(history):
    for name, module in FORMATS.items():
        for item in items_of(module.to_request(history)):
            is_beta = name == "anthropic" and any(word in str(item) for word in ("'compaction'", "'mcp_"))
            consumed((BETA if is_beta else ADAPTERS[name]).validate_python(item))


def units(name, history):
    """A request as the JSON of each thing that a cache compares in turn: an item, or an Anthropic block."""
    request = FORMATS[name].to_request(history)
    if name != "anthropic":
        return [json.dumps(item) for item in items_of(request)]
    turns = [{"role": "system", "content": request.get("system", [])}, *request["messages"]]
    return [json.dumps([turn["role"], block]) for turn in turns for block in blocks_of(turn["content"])]


@examples
@given(histories)
def test_every_cut_is_valid(history):
    for cut in range(len(history)):
        check_all(history[:cut])
        check_all(history[cut:])
    check_types(history)


@examples
@given(malformed)
def test_whatever_decodes_is_valid_and_shares_nothing(history):
    before = copy.deepcopy(history)
    check_all(history)
    for module in FORMATS.values():
        wreck(module.to_request(history))
    assert history == before


@examples
@given(histories, histories)
def test_nothing_changes_before_a_users_turn(history, more):
    for name in FORMATS:
        earlier = units(name, [*history, ASK])
        for cut in range(len(more)):
            assert units(name, [*history, ASK, *more[: cut + 1]])[: len(earlier)] == earlier


@examples
@given(histories, st.sampled_from([Text("Done"), ToolCall("open", "f")]))
def test_what_the_model_was_sent_stays_when_it_answers(history, last):
    """After a whole turn even the made-up turns stay, as the reply is an answer to them."""
    history = [*history, Message.assistant(last)]
    answer = [Message.assistant("Hm", ToolCall("new", "f")), Message.tool("new", "ok")]
    for name in FORMATS:
        earlier = units(name, history)
        assert units(name, history + answer)[: len(earlier)] == earlier


@examples
@given(histories, histories, st.sampled_from(IDS))
def test_no_good_result_or_user_text_is_lost(before, after, call_id):
    turn = Message.assistant(*SIGNED, ToolCall(call_id, "f"), ToolCall("unanswered", "f"))
    history = [*before, Message.user("needle"), turn, Message.tool(call_id, "found"), *after]
    said = sum(part == Text("hello") for each in history if each.role == "user" for part in each.parts)
    for module in FORMATS.values():
        back = module.decode(module.to_request(history))
        heard = [
            part.text for each in back if each.role == "user" for part in each.parts if type(part) is Text
        ]
        assert heard.count("needle") == 1
        assert heard.count("hello") >= said
        assert [result.text for each in back for result in each.tool_results].count("found") == 1
    assert any(each.parts[:3] == SIGNED for each in anthropic.decode(anthropic.to_request(history))), (
        "the thinking of a kept turn stays"
    )


@examples
@given(histories)
def test_signed_blocks_are_whole_or_absent(history):
    whole = anthropic.encode([Message.assistant(*SIGNED)])[0]["content"]
    for turn in anthropic.to_request(history)["messages"]:
        assert all(block in whole for block in blocks_of(turn["content"]) if "thinking" in block["type"])
    for item in openai_responses.to_request(history)["input"]:
        if item.get("type") == "reasoning":
            sent = [("rs_1", "enc1"), ("rs_2", "enc2"), ("rs_h0", "enc_h0"), ("rs_h0b", "enc_h0b")]
            assert (item["id"], item["encrypted_content"]) in sent
    assert "sig" not in str([openai_chat.to_request(history), openai_responses.to_request(history)])


USE = {"type": "tool_use", "id": "a", "name": "f", "input": {}}
OUTPUT = {"type": "function_call_output", "call_id": "a", "output": "ok"}
VALID = {
    "openai_chat": {
        "messages": [
            {"role": "developer", "content": "Rules"},
            USER | {"name": "guest"},
            chat_calls("a", arguments='{ "q":"\\ud83d\\ude00 \\\\ud83d" }'),
            {"role": "tool", "tool_call_id": "a", "content": ""},
        ]
    },
    "openai_responses": {
        "input": [
            USER,
            reasoning("rs_1", encrypted_content="enc"),
            reply("On it"),
            function_call("a", id="fc_1"),
            OUTPUT,
        ]
    },
    "anthropic": {
        "system": [{"type": "text", "text": "Rules", "cache_control": {"type": "ephemeral"}}],
        "messages": [
            USER,
            {"role": "assistant", "content": [{"type": "compaction", "content": "So far"}, USE]},
            {
                "role": "user",
                "content": [{"type": "tool_result", "tool_use_id": "a"}, {"type": "text", "text": "So?"}],
            },
        ],
    },
}


@pytest.mark.parametrize("name", FORMATS)
def test_a_valid_request_comes_out_as_it_went_in(name):
    repairs = []
    request = FORMATS[name].to_request(FORMATS[name].decode(VALID[name]), on_repair=repairs.append)
    assert (request, repairs) == (VALID[name], [])


@pytest.mark.parametrize("module", FORMATS.values())
def test_repairs_are_reported(module):
    repairs = []
    history = numbered([Message.user("\ud83d", Image()), Message.assistant(ToolCall("a", "f"))])
    module.to_request(history, on_repair=repairs.append)
    assert [repair[:2] for repair in repairs] == [("content", 0), ("unanswered_call", 1), ("content", None)]
    assert items_of(module.to_request([])) == [{"role": "user", "content": OPENING}]
    with pytest.raises(InvalidValue, match=r"messages\[0\] is not a Message"):
        module.to_request([USER])


def test_chat_splits_many_calls_and_moves_images_after_the_results():
    calls = [ToolCall(f"c{number}", "f") for number in range(130)]
    results = [ToolResult(call.id, "ok") for call in calls[1:]] + [ToolResult("c0", [Image(data=PNG)], True)]
    history = [ASK, *(Message.assistant(call) for call in calls), Message("tool", results)]
    check_all(history)
    messages = openai_chat.to_request(history)["messages"]
    assert [len(message["tool_calls"]) for message in messages if "tool_calls" in message] == [128, 2]
    assert messages[129]["content"][0]["text"] == FAILED
    assert messages[-1]["content"][-1] == {"type": "image_url", "image_url": {"url": PNG_URL}}


def test_responses_ids_go_with_their_reasoning():
    history = openai_responses.decode(
        [USER, reasoning("rs_1"), reply("On it"), function_call("a", id="fc_1"), OUTPUT]
    )
    said = {"type": "message", "role": "assistant", "content": "On it"}
    assert openai_responses.to_request(history) == {"input": [USER, said, function_call("a"), OUTPUT]}


def test_responses_reasoning_goes_with_the_item_that_followed_it():
    items = [USER, reasoning("rs_1", encrypted_content="enc"), reply(""), function_call("a", id="fc"), OUTPUT]
    assert openai_responses.to_request(openai_responses.decode(items))["input"] == [
        USER,
        function_call("a"),
        OUTPUT,
    ]


@pytest.mark.parametrize("kind", ["shell_call", "local_shell_call", "apply_patch_call", "computer_call"])
def test_an_interrupted_built_in_call_gets_an_output_that_can_say_so(kind):
    history = openai_responses.decode([USER, {"type": kind, "call_id": "a", "action": {}}])
    check_all(history)
    output = openai_responses.to_request(history)["input"][-1]
    assert output["type"] == f"{kind.replace('computer', 'function')}_output"
    assert INTERRUPTED in str(output)


def test_only_anthropic_resumes_a_paused_turn():
    history = [ASK, Message.assistant("Searching", stop_reason="pause_turn")]
    assert anthropic.to_request(history)["messages"][-1] == {"role": "assistant", "content": "Searching"}
    for module in (openai_chat, openai_responses):
        assert items_of(module.to_request(history))[-1]["content"] == CONTINUE


def test_a_later_system_message_leaves_anthropics_system_prompt_alone():
    request = anthropic.to_request([Message.system("Rules"), ASK, Message.system("More")])
    content = [{"type": "text", "text": text} for text in ("Go", "More")]
    assert request == {"system": "Rules", "messages": [{"role": "user", "content": content}]}


def test_every_cut_of_recorded_histories(shared_data):
    runs = [run["traj"] for run in json.loads((shared_data / "data/tau-bench/airline.json").read_bytes())]
    folder = shared_data / "samples/frameworks"
    samples = [json.loads(path.read_bytes()) for name in FORMATS for path in folder.glob(f"{name}_*.json")]
    assert samples
    for recorded in runs[:: 1 if LONG else 25] + samples:
        _, history = decode_any(recorded)
        check_types(history)
        for cut in range(len(history)):
            check_all(history[:cut])
            check_all(history[cut:])


@pytest.mark.parametrize("module", [anthropic, openai_chat, openai_responses])
def test_plain_messages_get_the_request_that_the_longer_way_gives(module):
    def history(**extra):
        calls = [ToolCall("a", "f", {"x": ["\\ud800"]}, **extra), ToolCall("b", "not legal", **extra)]
        return [
            Message.user("Go", **extra),
            Message.assistant("Looking.", calls[0], **extra),
            Message.tool("a", " ", **extra),
            Message.assistant(calls[0], "And again.", calls[1], **extra),
            Message.tool("b", "", is_error=True, **extra),
            Message.tool("a", "done", name="f", **extra),
        ]

    assert module.to_request(history()) == module.to_request(history(extra={"elsewhere": {}}))
