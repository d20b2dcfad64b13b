"""The providers' rules for a request, checked on plain JSON. Nothing here shares code with the repair."""

import base64
import json
import re

from agentstate import formats

OUTPUT_CALLS = {"function_call", "custom_tool_call", "computer_call", "local_shell_call", "shell_call"}
OUTPUT_CALLS.add("apply_patch_call")
HOSTED_ENDS = {
    "mcp_approval_response": "mcp_approval_request",
    "program_output": "program",
    "tool_search_output": "tool_search_call",
}
IMAGE_STARTS = {
    "image/png": b"\x89PNG",
    "image/jpeg": b"\xff\xd8",
    "image/gif": b"GIF",
    "image/webp": b"RIFF",
}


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


def objects_in(value):
    if isinstance(value, dict):
        yield value
    if isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from objects_in(inner)


def check_keys(request):
    for each in objects_in(request):
        require(not each.keys() & {"parsed_arguments", "parsed", "parsed_output", "created_by"}, "H8", each)
        if "name" in each and each.keys() & {"arguments", "input"}:
            require(re.fullmatch(r"[A-Za-z0-9_-]{1,64}", each["name"]), "H7", each)
        if str(each.get("file_data")).startswith("data:application/pdf"):
            require(each.get("filename"), "H11", each)


def check_server(request, server):
    """The rules of a server that is compatible with Chat Completions."""
    messages = request["messages"]
    for before, message in zip([{}, *messages], messages, strict=False):
        ids = [call["id"] for call in message.get("tool_calls", ())]
        if server == "mistral":
            require((before.get("role"), message["role"]) != ("tool", "user"), "H11", message)
            require(all(re.fullmatch("[A-Za-z0-9]{9}", each) for each in ids), "H11", ids)
        if server == "kimi":
            require(all(re.fullmatch(r"functions\.[\w-]+:\d+", each) for each in ids), "H11", ids)
        if server == "deepseek" and ids:
            require(isinstance(message.get("reasoning_content"), str), "H10", message)


def check_chat(request):
    check_unicode(request)
    check_keys(request)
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
        require(calls or content or message.get("audio") or message.get("refusal"), "C6", message)
        require(message.get("audio", {"id": ""}).keys() == {"id"}, "H9", message)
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
    check_keys(request)
    check_hosted_items(items)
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
        if kind in ("computer_call", "local_shell_call"):
            require("id" in item, "id", item)
            require(
                reasoned or re.fullmatch(r"(cu|lsh)_[0-9a-f]{32}", item["id"]), "R4", item
            )  # Not a server's.
        elif is_models(item) and (kind == "message" or kind in OUTPUT_CALLS):
            require(reasoned or "id" not in item, "R4", item)
    require(not waiting, "R1", waiting)
    require(not by_model, "turns", items[-1])


def check_hosted_items(items):
    opened, waiting = set(), set()
    for index, item in enumerate(items):
        kind = item.get("type")
        require(kind != "compaction_trigger" or index == len(items) - 1, "trigger", item)
        if kind in ("mcp_approval_request", "program", "tool_search_call"):
            opened.add(key := item.get("call_id", item.get("id")))
            waiting.add((kind, key))
        elif start := HOSTED_ENDS.get(kind):
            half = (start, item.get("call_id", item.get("approval_request_id")))
            require(half in waiting, "H2", item)
            waiting.remove(half)
        elif item.get("role") == "user":
            require(not waiting, "H2", waiting)
        for named in (item.get("approval_request_id"), item.get("caller", {}).get("caller_id")):
            require(named is None or named in opened, "H3", item)
        require(kind != "item_reference" or not str(item.get("id")).startswith("fc_"), "H3", item)
        require("shortened" not in item, "H4", item)
        # In the samples, such an id says which reasoning the item came after.
        if kind == "web_search_call" and index and (found := re.fullmatch(r"ws_(\d+b)", str(item.get("id")))):
            require(items[index - 1].get("id") != f"ws_{found[1][:-1]}", "H2", item)
    require({kind for kind, _ in waiting} <= {"program"}, "H2", waiting)


def is_models(item):
    if item.get("type") == "compaction_trigger":
        return False
    if "role" in item:
        return item["role"] == "assistant"
    return not item.get("type", "").endswith(("_output", "_response"))


def blocks_of(content):
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def check_text(blocks):
    for block in blocks:
        require(block["type"] != "text" or block["text"].strip(), "A5", block)


def check_hosted_blocks(messages):
    opened, waiting, sources = set(), set(), {"document": [], "search_result": [], "web_search_result": []}
    for index, message in enumerate(messages):
        for place, block in enumerate(blocks_of(message["content"])):
            kind = block["type"]
            require(message["role"] == "assistant" or kind == "tool_result" or not waiting, "H1", waiting)
            if kind in ("server_tool_use", "mcp_tool_use"):
                require(message["role"] == "assistant" and block.get("id") not in opened, "H1", block)
                opened.add(block.get("id"))
                waiting.add(block.get("id"))
            elif kind.endswith("_tool_result"):
                require(block.get("tool_use_id") in waiting, "H1", block)
                waiting.remove(block.get("tool_use_id"))
            elif kind == "compaction" and block.get("signature"):
                require((index, place) == (0, 0), "H5", block)
            require(block.get("caller", {}).get("tool_id") in {None, *opened}, "H3", block)
            for each in objects_in(block):
                if each.get("type") in sources:
                    sources[each["type"]].append(each)
            for citation in (block.get("citations") or ()) if kind == "text" else ():
                check_citation(citation, sources)
    # The model says nothing more until a call has its result, so text after an open one shows a lost result.
    is_open = False
    for block in (block for message in messages for block in blocks_of(message["content"])):
        is_open = is_open or block.get("id", "") in waiting
        require(not (is_open and block["type"] == "text"), "H1", waiting)


def check_citation(citation, sources):
    if "document_index" in citation:
        cited = sources["document"][citation["document_index"] :][:1]
        require([each.get("title") for each in cited] == [citation["document_title"]], "H3", citation)
    elif "search_result_index" in citation:
        cited = sources["search_result"][citation["search_result_index"] :][:1]
        require([each["source"] for each in cited] == [citation["source"]], "H3", citation)
    elif "url" in citation:
        require(citation["url"] in [each["url"] for each in sources["web_search_result"]], "H3", citation)


def check_limits(request):
    require(sum(bool(each.get("cache_control")) for each in objects_in(request)) <= 4, "H6", "cache marks")
    require(len(json.dumps(request)) <= 32 * 2**20, "H6", "size")
    for each in objects_in(request):
        if each.get("type") == "image" and (source := each["source"])["type"] == "base64":
            require(len(source["data"]) <= 5 * 2**20, "H6", "image size")
            require(
                base64.b64decode(source["data"]).startswith(IMAGE_STARTS[source["media_type"]]), "H6", each
            )


def check_anthropic(request, *, paused=False):
    """`paused` says that the history may end on a `pause_turn`, which the request itself does not show."""
    check_unicode(request)
    messages = request["messages"]
    if "system" in request:
        check_text(blocks_of(request["system"]))
        require({block["type"] for block in blocks_of(request["system"])} == {"text"}, "system", request)
    require(messages, "A12", request)
    check_keys(request)
    check_limits(request)
    check_hosted_blocks(messages)
    seen, waiting, running = set(), [], set()
    is_summarized = any(
        block.get("signature") and block["type"] == "compaction"
        for block in blocks_of(messages[0]["content"])
    )
    for index, message in enumerate(messages, is_summarized):
        role, blocks = message["role"], blocks_of(message["content"])
        require(role == ("user", "assistant")[index % 2], "A12", message)
        require(message.keys() == {"role", "content"}, "unknown key", message)
        require(blocks, "A5", message)
        check_text(blocks)
        results = [block for block in blocks if block["type"] == "tool_result"]
        answered = [block["tool_use_id"] for block in results]
        require(set(waiting) <= set(answered), "A1", waiting)
        require(sorted(answered) == sorted({*waiting, *running.intersection(answered)}), "A2", answered)
        running -= set(answered)
        running |= {block["tool_use_id"] for block in results if block.get("status") == "running"}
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


def check_gemini(request):
    check_unicode(request)
    contents, called = request["contents"], []
    require(contents[0]["role"] == contents[-1]["role"] == "user", "G1, G9", contents)
    for before, turn in zip([{}, *contents], contents, strict=False):
        parts = turn["parts"]
        require(parts and all(parts), "G8", turn)
        require(not (turn["role"] == before.get("role") == "model"), "G1", turn)
        answers = [part["function_response"] for part in parts if "function_response" in part]
        require([(each.get("id"), each["name"]) for each in answers] == called, "G2, G3", turn)
        require(len(answers) in (0, len(parts)), "G2", turn)
        require(all(isinstance(each["response"], dict) for each in answers), "a response is an object", turn)
        calls = [part for part in parts if "function_call" in part]
        require(not calls or (turn["role"] == "model" and calls[0].get("thought_signature")), "G4, G5", turn)
        called = [(part["function_call"].get("id"), part["function_call"]["name"]) for part in calls]


def check_bedrock(request):
    check_unicode(json.loads(json.dumps(request, default=len)))
    messages, called, ids = request["messages"], set(), set()
    require(
        [each["role"] for each in messages] == ["user", "assistant"] * (len(messages) // 2) + ["user"],
        "turns",
        messages,
    )
    for turn in messages:
        blocks = turn["content"]
        require(blocks and all(len(block) == 1 for block in blocks), "a block has one key", turn)
        kinds = [next(iter(block)) for block in blocks]
        answered = [block["toolResult"]["toolUseId"] for block in blocks if "toolResult" in block]
        require(
            sorted(answered) == sorted(called) and set(kinds[: len(called)]) <= {"toolResult"},
            "results",
            turn,
        )
        called = {block["toolUse"]["toolUseId"] for block in blocks if "toolUse" in block}
        for call_id in called:
            check_id(call_id, ids, "ids")
        require(turn["role"] == "user" or not {"image", "document"} & {*kinds}, "media is the user's", turn)
        require("document" not in kinds or "text" in kinds, "a document needs a text", turn)
    found = [*objects_in(request)]
    require(all(each["text"].strip() for each in found if each.keys() == {"text"}), "no blank text", request)
    require(sum("cachePoint" in each for each in found) <= 4, "cache points", request)
    names = [each["document"]["name"] for each in found if "document" in each]
    require(len({*names}) == len(names), "documents have their own names", names)
    require(all(re.fullmatch(r"[\w()\[\]-]+( [\w()\[\]-]+)*", name) for name in names), "names", names)


def check_all(messages):
    """Check the request that each format makes of a history."""
    check_chat(formats.openai_chat.to_request(messages))
    check_responses(formats.openai_responses.to_request(messages))
    paused = any(message.stop_reason in ("pause_turn", "compaction") for message in messages)
    check_anthropic(formats.anthropic.to_request(messages), paused=paused)
    check_gemini(formats.gemini.to_request(messages))
    check_bedrock(formats.bedrock.to_request(messages))
