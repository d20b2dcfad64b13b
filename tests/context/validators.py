"""The providers' rules for a request, checked on plain JSON. Nothing here shares code with the repair."""

import json
import re

from agentstate import formats

OUTPUT_CALLS = {"function_call", "custom_tool_call", "computer_call", "local_shell_call", "shell_call"}
OUTPUT_CALLS.add("apply_patch_call")


def require(holds, rule, where):
    if not holds:
        raise AssertionError(f"{rule}: {ascii(where)[:2000]}")


def check_unicode(request):
    require(not re.search("[\ud800-\udfff]", json.dumps(request, ensure_ascii=False)), "A13", request)


def check_arguments(text):
    require(isinstance(text, str), "arguments are text", text)
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return
    check_unicode(value)


def check_id(call_id, seen, rule):
    require(re.fullmatch(r"[A-Za-z0-9_-]{1,40}", call_id or "") and call_id not in seen, rule, call_id)
    seen.add(call_id)


def check_chat(request):
    check_unicode(request)
    messages = request["messages"]
    require(messages, "C3", request)
    seen, waiting = set(), set()
    for message in messages:
        require(message["role"] in ("system", "developer", "user", "assistant", "tool"), "role", message)
        content = message.get("content")
        if message["role"] != "user" and isinstance(content, list):
            require(not {b["type"] for b in content} & {"image_url", "file", "input_audio"}, "media", message)
        if message["role"] == "tool":
            require(message.get("tool_call_id") in waiting, "C2", message)
            require(content is not None and content != [], "C6", message)
            waiting.remove(message["tool_call_id"])
            continue
        require(not waiting, "C1", waiting)
        require(not message.keys() & {"annotations", "function_call"}, "response-only key", message)
        calls = message.get("tool_calls", ())
        require("tool_calls" not in message or (calls and message["role"] == "assistant"), "C3", message)
        require(len(calls) <= 128, "C5", len(calls))
        require(calls or content, "C6", message)
        require(content != [], "C6", message)
        for call in calls:
            check_id(call.get("id"), seen, "C4")
            waiting.add(call["id"])
            if call["type"] == "function":
                check_arguments(call["function"]["arguments"])
    require(not waiting, "C1", waiting)
    speakers = [message["role"] for message in messages if message["role"] not in ("system", "developer")]
    require(speakers and speakers[0] == "user" and speakers[-1] != "assistant", "turns", speakers)


def check_responses(request):
    check_unicode(request)
    items = request["input"]
    require(items, "empty", request)
    seen, item_ids, waiting, reasoned, by_model = set(), set(), {}, False, False
    for item, following in zip(items, [*items[1:], {"role": "user"}], strict=True):
        kind = item.get("type", "message" if "role" in item else "item_reference")
        if item.get("role") not in ("system", "developer"):
            by_model = is_models(item)
        reasoned = reasoned and is_models(item)
        if "id" in item and kind != "local_shell_call_output":
            require(item["id"] and item["id"] not in item_ids, "R7", item)
            item_ids.add(item["id"])
        if kind == "reasoning":
            require(item.get("id") and item.get("encrypted_content"), "R5", item)
            require(isinstance(item.get("summary"), list) and not item.get("content"), "R7", item)
            require(is_models(following), "R3", item)
            reasoned = True
        elif kind in OUTPUT_CALLS:
            check_id(item.get("call_id"), seen, "call id")
            waiting[item["call_id"]] = kind
            if kind == "function_call":
                check_arguments(item["arguments"])
        elif kind.removesuffix("_output") in OUTPUT_CALLS:
            call_id = item.get("call_id", item.get("id"))
            require(waiting.pop(call_id, None) == kind.removesuffix("_output"), "R2", item)
        elif kind == "message":
            require(item.get("content"), "empty", item)
            require(is_models(item) or not waiting, "R1", waiting)
        if is_models(item) and (kind == "message" or kind in OUTPUT_CALLS):
            require(reasoned or "id" not in item, "R4", item)
    require(not waiting, "R1", waiting)
    require(not by_model, "turns", items[-1])


def is_models(item):
    if "role" in item:
        return item["role"] == "assistant"
    return not item.get("type", "").endswith(("_output", "_response"))


def blocks_of(content):
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def check_text(blocks):
    for block in blocks:
        require(block["type"] != "text" or block["text"].strip(), "A5", block)


def check_anthropic(request, *, paused=False):
    """`paused` says that the history may end on a `pause_turn`, which the request itself does not show."""
    check_unicode(request)
    messages = request["messages"]
    if "system" in request:
        check_text(blocks_of(request["system"]))
        require({block["type"] for block in blocks_of(request["system"])} == {"text"}, "system", request)
    require(messages, "A12", request)
    seen, waiting = set(), []
    for index, message in enumerate(messages):
        role, blocks = message["role"], blocks_of(message["content"])
        require(role == ("user", "assistant")[index % 2], "A12", message)
        require(message.keys() == {"role", "content"}, "unknown key", message)
        require(blocks, "A5", message)
        check_text(blocks)
        results = [block for block in blocks if block["type"] == "tool_result"]
        answered = [block["tool_use_id"] for block in results]
        require(set(waiting) <= set(answered), "A1", waiting)
        require(sorted(answered) == sorted(waiting), "A2", answered)
        require(blocks[: len(results)] == results, "A3", message)
        for result in results:
            require(result.get("content") or not result.get("is_error"), "empty error", result)
            check_text(blocks_of(result.get("content") or []))
        waiting = [block.get("id") for block in blocks if block["type"] == "tool_use"]
        for call_id in waiting:
            require(role == "assistant", "A1", message)
            check_id(call_id, seen, "A4")
        for block in blocks:
            if key := {"thinking": "signature", "redacted_thinking": "data"}.get(block["type"]):
                require(block.get(key) and role == "assistant", "A6", block)
    require(not waiting, "A1", waiting)
    if messages[-1]["role"] == "assistant":
        require(paused, "A9", messages[-1])


def check_all(messages):
    """Check the request that each format makes of a history."""
    check_chat(formats.openai_chat.to_request(messages))
    check_responses(formats.openai_responses.to_request(messages))
    paused = any(message.stop_reason == "pause_turn" for message in messages)
    check_anthropic(formats.anthropic.to_request(messages), paused=paused)
