"""What the server has yet to do survives a compaction, and what it did stays readable."""

import json

import pytest

from agentstate import BudgetTooSmall, Message
from agentstate.context.transcript import render
from agentstate.context.turns import CANCELLED
from agentstate.formats import anthropic, openai_chat, openai_responses
from tests.context.hosted import (
    LONG_TEXT,
    THINKING,
    called_by,
    claude,
    code_result,
    result,
    search_result,
    server_use,
    text,
    use,
    user,
)
from tests.context.test_links import FILLER, blocks, compacted, items, kinds
from tests.context.validators import check_all, check_hosted_blocks

ASK = Message.user("go")


def reasoning(n):
    return {"type": "reasoning", "id": f"rs_{n}", "summary": [], "encrypted_content": "Z" * 300}


def approval(n, arguments="{}", **answer):
    request = {"type": "mcp_approval_request", "id": f"r{n}", "name": "drop", "server_label": "s"}
    response = {"type": "mcp_approval_response", "approval_request_id": f"r{n}", "approve": True}
    return [request | {"arguments": arguments}, response | answer]


def ran(n):
    call = {"type": "mcp_call", "id": f"m{n}", "name": "drop", "server_label": "s", "arguments": "{}"}
    return call | {"output": LONG_TEXT * 3, "approval_request_id": f"r{n}"}


@pytest.mark.parametrize("reasons_first", [False, True])
@pytest.mark.parametrize("anchor", [1, 3])
def test_a_chain_of_approvals_folds_and_only_the_newest_is_left_to_run(reasons_first, anchor):
    history = [ASK, *openai_responses.decode([reasoning(0), *approval(0)])]
    for n in range(1, 14):
        step = [reasoning(n), ran(n - 1)] if reasons_first else [ran(n - 1), reasoning(n)]
        history += openai_responses.decode([*step, *approval(n)])
        view = compacted(history, 1000, anchor=anchor)
        check_all(view)
        sent = items(view)
        assert sent[-2:] == approval(n)
        named = [each.get("approval_request_id") for each in sent[:-1] if each.get("type") != "mcp_call"]
        done = {each.get("approval_request_id") for each in sent if each.get("type") == "mcp_call"}
        assert set(filter(None, named)) <= done
    assert len(sent) < 16


def test_an_approved_call_that_cannot_fit_is_an_error():
    history = [ASK, *openai_responses.decode([reasoning(0), *approval(0, LONG_TEXT * 9)])]
    with pytest.raises(BudgetTooSmall):
        compacted(history, 1000)


def test_an_open_call_is_kept_with_its_thinking_or_the_model_is_told():
    turn = anthropic.decode([claude(THINKING, server_use(1), use(1)), user(result(1, LONG_TEXT * 20))])
    kept = blocks(compacted([ASK, *turn], 1500))
    assert kinds(kept) == ["text", "thinking", "server_tool_use", "tool_use", "tool_result"]
    dropped = blocks(compacted([*FILLER, ASK, *turn], 1500))
    assert "server_tool_use" not in kinds(dropped) and CANCELLED in dropped[-1]["text"]


def test_a_finished_call_does_not_look_open_when_its_result_is_left_out():
    large = search_result(1)
    large["content"] *= 20
    paused = anthropic.decode(claude(server_use(1), large, server_use(2), stop="pause_turn"))
    sent = blocks(compacted([ASK, *paused], 1000))
    assert [each["id"] for each in sent if "id" in each] == ["srv2"]
    with pytest.raises(AssertionError, match="H1"):
        check_hosted_blocks([claude(server_use(1), text("[left out]"), server_use(2))])


@pytest.mark.parametrize("is_later", [False, True])
def test_a_search_inside_an_open_program_is_left_out_without_a_note(is_later):
    inner = called_by(1)
    large = search_result(2, **inner)
    large["content"] *= 20
    start = [server_use(1, "code_execution"), use(1, **inner)]
    search = [server_use(2, **inner), large, use(2, **inner)]
    turns = [claude(*start), user(result(1)), claude(*search)] if is_later else [claude(start[0], *search)]
    view = compacted([ASK, *anthropic.decode([*turns, user(result(2))])], 1000)
    check_all(view)
    assert kinds(blocks(view)) == ["text", "server_tool_use", *["tool_use", "tool_result"] * (1 + is_later)]


def hosted_history():
    said = claude(
        server_use(1, "code_execution"), code_result(1), server_use(2), search_result(2), text("Ran.")
    )
    refusal = [reasoning(0), *approval(0, approve=False, reason="never drop it")]
    return [ASK, *anthropic.decode(said), Message.user("on"), *openai_responses.decode(refusal)]


def test_hosted_blocks_are_readable_in_transcripts_and_notes():
    history = hosted_history()
    notes = compacted([*history, *FILLER, ASK], 1500, anchor=1)[1].text
    for shown in ("\n".join(map(render, history)), notes):
        assert "return_code: 3" in shown and "approve: false; reason: never drop it" in shown
        assert "https://example.com/2" in shown and "EEEE" not in shown


def test_another_provider_gets_a_stable_record_outside_the_models_turns():
    history = hosted_history()
    sent = openai_chat.to_request(history)["messages"]
    told = json.dumps([each for each in sent if each["role"] == "user"])
    assert "return_code: 3" in told and "never drop it" in told and len(told) < 1500
    assert [each["content"] for each in sent if each["role"] == "assistant"] == [[text("Ran.")]]
    assert openai_chat.to_request([*history, Message.assistant("ok"), ASK])["messages"][: len(sent)] == sent


def test_an_interrupted_computer_call_goes_without_its_reasoning():
    call = {"type": "computer_call", "id": "cu_1", "call_id": "c", "action": {"type": "screenshot"}}
    sent = items([ASK, *openai_responses.decode([reasoning(1), call]), ASK])
    assert kinds(sent) == ["user", "function_call", "function_call_output", "user"]
