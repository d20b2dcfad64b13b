"""Blocks that depend on each other, across cuts, crashes and compactions."""

import json
import os
import subprocess
import sys
from itertools import pairwise
from typing import Annotated, Union, get_args, get_origin

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.types import responses as sdk
from typing_extensions import get_type_hints

import agentstate
from agentstate import Message, SummarizingCompactor, ToolCall, UnknownPart
from agentstate.context import links
from agentstate.context.valid import valid_view
from agentstate.formats import anthropic, openai_chat, openai_responses
from agentstate.formats._keys import RESPONSES
from tests.context import hosted
from tests.context.hosted import claude, search_result, server_use, text, thought, use, user
from tests.context.test_requests import ASK, LONG, USER, check_types
from tests.context.validators import blocks_of, check_all, check_server

FILLER = [Message.user("old"), Message.assistant(hosted.LONG_TEXT)] * 6


def compacted(history, budget, **options):
    return SummarizingCompactor(budget, **options).compact_sync(history).messages


def blocks(history):
    return [
        block for turn in anthropic.to_request(history)["messages"] for block in blocks_of(turn["content"])
    ]


def items(history):
    return openai_responses.to_request(history)["input"]


def kinds(listed):
    return [each.get("type") or each["role"] for each in listed]


@pytest.mark.parametrize("turn", hosted.TURNS[0])
def test_every_cut_of_each_kind_of_turn_is_valid(turn):
    check_types(turn)
    for cut in range(1, len(turn) + 1):
        for piece in (turn[:cut], [*turn[:cut], ASK], turn[cut:]):
            check_all(piece)
            view = valid_view(piece).messages
            assert valid_view(view) == (view, [])


@pytest.mark.parametrize("turn", hosted.TURNS[0])
def test_each_kind_of_call_has_the_sdks_types_without_its_reasoning(turn):
    exchanges = [ASK, *(each for each in turn if each.tool_calls or each.tool_results), ASK]
    check_all(exchanges)
    check_types(exchanges)


@settings(max_examples=1000 if LONG else 15)
@given(hosted.conversations, st.integers(0, 5), st.integers(400, 2500), st.integers(0, 3), st.integers(0, 20))
def test_compacted_conversations_are_valid(history, lost, budget, anchor, pin):
    history = history[: len(history) - lost]
    try:
        view = compacted(history, budget, anchor=anchor, pinned=lambda message: message.position == pin)
        again = compacted([*view, *hosted.turns(9)[pin], ASK], budget)
    except agentstate.BudgetTooSmall:
        view, again = compacted(history, 6000), []
    for each in (view, again):
        check_all(each)
        check_types(each)
        for server in ("mistral", "kimi", "deepseek"):
            check_server(openai_chat.to_request(each, server=server), server)


@pytest.mark.parametrize("number", range(6))
def test_whole_hosted_turns_go_back_as_they_came(number):
    turns = [*hosted.anthropic_turns(0)[number], user(text("next"))]
    assert blocks(anthropic.decode(turns)) == [block for turn in turns for block in turn["content"]]


@pytest.mark.parametrize(
    "ending", [[claude(server_use(1), stop="pause_turn")], [claude(server_use(1), use(1))]]
)
def test_a_server_call_stays_open_until_the_user_speaks(ending):
    history = anthropic.decode([USER, *ending])
    assert server_use(1) in blocks(history)
    assert server_use(1) not in blocks([*history, ASK])


def test_citations_follow_their_documents():
    cited = claude(text("so", hosted.citation(0, 0), hosted.citation(1, 1)))
    history = anthropic.decode([user(hosted.document(0)), user(hosted.document(1)), cited, USER])
    assert blocks(history)[2] == cited["content"][0]
    assert blocks(history[1:])[1] == text("so", hosted.citation(1, 0))
    assert blocks(history[2:])[1] == text("so")


def test_a_running_call_gets_its_final_result():
    history = anthropic.decode(hosted.anthropic_turns(0)[6][:5])
    assert [each["status"] for each in blocks(history) if "status" in each] == ["running", "completed"]
    assert [each["status"] for each in blocks(history[:3] + history[4:]) if "status" in each] == ["completed"]
    for module in (anthropic, openai_chat, openai_responses):
        for piece in (history, history[3:], [*history[:4], ASK, history[4]]):
            assert "FINAL" in str(module.to_request(piece))


def test_a_signed_summary_comes_first_and_outlasts_our_own_compaction():
    history = [Message.system("Rules"), ASK, *anthropic.decode(hosted.signed_summary())]
    assert kinds(blocks(history)) == ["compaction"]
    assert items(history)[1] == USER
    view = compacted([*history, *FILLER, ASK], 600)
    check_all(view)
    assert blocks(view)[0] == hosted.signed_summary()["content"][0]


@pytest.mark.parametrize("stop", ["pause_turn", "compaction"])
@pytest.mark.anyio
async def test_a_run_goes_on_after_a_pause(stop):
    session = agentstate.connect("memory://").session("s")
    async with session.run("Go") as run:
        await run.add(*anthropic.decode(claude(server_use(1), stop=stop)))
        assert (run.answered, await run.open_calls()) == (False, [])
        assert blocks(await run.context())[-1] == server_use(1)
        await run.add(*anthropic.decode(claude(search_result(1), text("done"))))
        assert run.answered


def test_hosted_items_go_with_reasoning_that_cannot_be_sent_but_need_none():
    search = hosted.web_search(1)
    assert search in items(openai_responses.decode([USER, search]))
    assert search not in items(openai_responses.decode([search]))
    history = openai_responses.decode([USER, thought(1, encrypted_content=None), search])
    assert items(history) == items(valid_view(history).messages) == [USER]


def test_the_result_of_a_call_that_is_only_referred_to_becomes_text():
    stray = {"type": "function_call_output", "call_id": "a", "output": "found"}
    shown = items(openai_responses.decode([stray, USER, hosted.item("item_reference", "fc_1"), stray]))
    assert (shown[0], str(shown).count("found"), kinds(shown)) == (USER, 1, ["user", "user"])


def test_a_compaction_keeps_what_the_server_is_waiting_for():
    waiting = [thought(1), *hosted.approval(1)[:2]]
    assert items(compacted([*FILLER, *openai_responses.decode([USER, *waiting])], 1000))[-3:] == waiting
    program = anthropic.decode(hosted.anthropic_turns(1)[3][:5])
    shown = blocks(compacted([*FILLER, *program], 700))
    assert server_use(1, "code_execution") in shown
    assert use("1b", **hosted.called_by(1)) in shown


def test_stubs_keep_structure_and_exit_status():
    turns = [hosted.responses_turns(n)[kind] for n, kind in enumerate([4, 7, 4, 7, 4, 7])]
    shown = items(compacted(openai_responses.decode([each for turn in turns for each in turn]), 2400))
    shells = [each["output"][0] for each in shown if each.get("type") == "shell_call_output"]
    local = [json.loads(each["output"]) for each in shown if each.get("type") == "local_shell_call_output"]
    assert "left out" in str(shells) and "left out" in str(local)
    assert {each["outcome"]["exit_code"] for each in shells} == {each["exit_code"] for each in local} == {3}
    ran = anthropic.decode([USER, claude(server_use(1, "code_execution"), hosted.code_result(1))])
    (output,) = [each["content"] for each in blocks(compacted(ran, 330)) if "tool_use_id" in each]
    assert (output["return_code"], "left out" in output["stdout"]) == (3, True)


def test_a_json_result_stays_json_with_whole_records():
    rows = [{"id": number, "name": f"row {number}"} for number in range(900)]
    history = [
        ASK,
        Message.assistant(ToolCall("a", "f")),
        Message.tool("a", json.dumps({"rows": rows, "n": 900})),
    ]
    short = json.loads(compacted(history, 1000)[-1].text)
    assert (short["n"], short["rows"][:3]) == (900, rows[:3])
    assert "see position 2" in short["..."]


def test_an_unknown_part_of_any_shape_gets_a_stub():
    history = [ASK, Message.assistant(UnknownPart([hosted.LONG_TEXT] * 9, "other")), ASK]
    assert "left out: see position 1" in compacted(history, 500)[1].text


OLD = """
import asyncio, json, sys
import agentstate
from agentstate.formats import anthropic, openai_responses

async def main():
    async with agentstate.connect(sys.argv[1]) as store:
        for name, history in json.load(sys.stdin).items():
            module, session = globals()[name], store.session(name)
            await session.append(*module.decode(history))
            view = await session.context(agentstate.SummarizingCompactor(6000))
            print(json.dumps(module.to_request(view)))

asyncio.run(main())
"""


@pytest.mark.anyio
async def test_sessions_that_the_first_release_compacted_wrongly_are_valid(released, tmp_path):
    histories = {
        "anthropic": [each for n in range(12) for each in hosted.anthropic_turns(n)[0]] + [USER],
        "openai_responses": [each for n in range(16) for each in hosted.responses_turns(n)[3 + n % 2]],
    }
    old = subprocess.run(
        [sys.executable, "-c", OLD, str(tmp_path)],
        input=json.dumps(histories),
        cwd=released,
        env=os.environ | {"PYTHONPATH": str(released)},
        capture_output=True,
        text=True,
        check=True,
    )
    searches, shells = old.stdout.splitlines()
    assert searches.count("server_tool_use") > searches.count("web_search_tool_result")
    assert '"shortened"' in shells and '"exit_code": 0' in shells
    async with agentstate.connect(str(tmp_path)) as store:
        for name in histories:
            view = await store.session(name).context()
            check_all(view)
            check_types(view)
    shown = items(view)
    assert "'exit_code': 0" not in str(shown)
    for before, after in pairwise(kinds(shown)):
        assert before != "mcp_approval_response" or after == "mcp_call", "it would be acted on again"


HANDLING = {
    "message": "message",
    "reasoning": "reasoning",
    "call": "function_call custom_tool_call computer_call shell_call local_shell_call apply_patch_call",
    "result": "function_call_output custom_tool_call_output computer_call_output shell_call_output "
    "local_shell_call_output apply_patch_call_output",
    "opens": "mcp_approval_request program tool_search_call clock_call video_metadata_call video_read_call",
    "closes": "mcp_approval_response program_output tool_search_output clock_call_output "
    "video_metadata_call_output video_read_call_output",
    "needs_reasoning": "web_search_call file_search_call code_interpreter_call image_generation_call mcp_call "
    "item_reference",
    "summary": "compaction",
    "last": "compaction_trigger",
    "stands alone": "mcp_list_tools additional_tools configuration_update reasoning_deadline current_time_reminder",
    "content": "input_text input_image input_file input_audio output_text refusal",
}


def fields_by_type(*unions):
    found = {}
    for union in unions:
        if get_origin(union) in (Union, Annotated):
            members = get_args(union)[: 1 if get_origin(union) is Annotated else None]
            for kind, names in fields_by_type(*members).items():
                found.setdefault(kind, set()).update(names)
        else:
            model = getattr(union, "model_fields", None)
            hints = (
                {name: each.annotation for name, each in model.items()} if model else get_type_hints(union)
            )
            found.setdefault(str(hints["type"]).split("'")[1], set()).update(hints.keys() - {"type"})
    return found


def test_every_responses_type_in_the_sdk_has_a_stated_handling():
    taken = fields_by_type(
        sdk.ResponseInputItemParam,
        sdk.ResponseInputContentParam,
        sdk.ResponseFunctionCallOutputItemParam,
        sdk.response_output_message_param.Content,
    )
    given_back = fields_by_type(sdk.ResponseOutputItem, sdk.response_output_message.Content)
    stated = {kind: handling for handling, listed in HANDLING.items() for kind in listed.split()}
    assert stated.keys() == taken.keys() | given_back.keys()
    for kind, handling in stated.items():
        spare = {"call_id"} if kind == "local_shell_call_output" else set()  # The Agents SDK sends it.
        assert RESPONSES.table[kind].keys() == taken[kind] | spare, kind
        if handling in ("message", "content"):
            continue
        output = {"computer_call_output": {}}.get(kind, [])
        raw = {"type": kind, "id": "i", "call_id": "c", "name": "f", "input": "", "output": output}
        (part,) = openai_responses.decode(raw)[0].parts
        if isinstance(part, UnknownPart):
            rule = links.rule_of(part)
            assert getattr(rule, handling) if rule != links.Rule() else handling == "stands alone", kind
        else:
            assert handling == {"Thinking": "reasoning", "ToolCall": "call"}.get(
                type(part).__name__, "result"
            )
