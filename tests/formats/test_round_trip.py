import copy
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agentstate.formats.registry import decode_any
from tests.formats.support import FORMATS, PNG, PNG_URL, stored
from tests.spread import LONG

one = st.sampled_from
text = one(["", "a", "é\0\u2028", "\ud800", "\ud83d\ude00", "😀", "a\n\nb", "\\ud800"])
values = st.recursive(
    text | one([None, True, 0, 1.0, 1e22, 2**70]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(text, inner, max_size=2),
    max_leaves=3,
)
mappings = st.dictionaries(text, values, max_size=2)
unknown_keys = st.dictionaries(one(["x", "add", "drop", "_newer", "\udc00"]), values, max_size=1)
maybe = st.none() | text
url = one([PNG_URL, "https://example.com/a", "data:;base64,", "data:audio/wav;base64,AA", PNG, ""])
arguments = mappings.map(json.dumps) | one(
    [
        "",
        "{",
        "[]",
        "null",
        '{"a":NaN}',
        '{"a":1e999}',
        '{ "b":1.50,"b":"\\/" }',
        '{"\ud800":1}',
        None,
        {"a": 1},
    ]
)


def obj(optional=None, **required):
    required = {key: st.just(value) if isinstance(value, str) else value for key, value in required.items()}
    known = st.fixed_dictionaries(required, optional=optional or {})
    return st.builds(lambda first, second: first | second, known, unknown_keys)


def few(*choices):
    return st.lists(st.one_of(*choices), max_size=3)


role = one(["system", "developer", "user", "assistant", "assistant"])
file_keys = {"file_data": st.none() | url, "file_id": maybe, "filename": maybe}
chat_content = maybe | few(
    obj(type="text", text=text),
    obj(type="image_url", image_url=obj({"detail": text}, url=url)),
    obj(type="input_audio", input_audio=obj(data=text, format=one(["wav", "mpeg", "flac"]))),
    obj(type="file", file=obj(file_keys)),
    obj(type="refusal", refusal=text),
)
function = obj({"arguments": arguments}, name=text)
chat_calls = few(
    obj({"type": st.just("function"), "id": maybe}, function=function),
    obj(id=text, type="custom", custom=obj(name=text, input=text)),
    obj(type="future"),
)
assistant_keys = {"tool_calls": st.none() | chat_calls, "function_call": st.none() | function}
chat = few(
    obj({"content": chat_content}, role=role),
    obj(
        {"content": chat_content, "reasoning": maybe, "reasoning_content": maybe, **assistant_keys}, role=role
    ),
    obj({"content": chat_content, "name": maybe}, role="tool", tool_call_id=text),
    obj(role="function", name=text, content=maybe),
)

image_keys = {"image_url": st.none() | url, "file_id": maybe, "detail": one(["auto", "low", None])}
item_content = maybe | few(
    obj({"annotations": few(mappings)}, type=one(["input_text", "output_text"]), text=text),
    obj(image_keys, type="input_image"),
    obj({**file_keys, "file_url": url}, type="input_file"),
    obj(type="refusal", refusal=text),
)
pieces = st.none() | few(obj(type=one(["summary_text", "reasoning_text"]), text=text))
outputs = [f"{kind}_call_output" for kind in ("function", "custom_tool", "local_shell", "apply_patch")]
output_keys = {
    "output": item_content,
    "call_id": maybe,
    "id": text,
    "name": maybe,
    "status": st.just("failed"),
}
responses = few(
    obj({"content": item_content, "type": st.just("message"), "id": text}, role=role),
    obj({"id": text, "summary": pieces, "content": pieces, "encrypted_content": maybe}, type="reasoning"),
    obj({"arguments": arguments, "id": text}, type="function_call", call_id=text, name=text),
    obj(type="custom_tool_call", call_id=text, name=text, input=text),
    obj({"action": values}, type=one(["computer_call", "shell_call", "apply_patch_call"]), call_id=text),
    obj(output_keys, type=one(outputs)),
    obj(type="computer_call_output", call_id=text, output=obj(image_keys)),
    obj(type="shell_call_output", call_id=text, output=few(mappings)),
    obj({"type": one(["web_search_call", None])}, id=text),
)

source = st.one_of(
    obj(type="base64", media_type=one(["image/png", "application/pdf", "text/plain", ""]), data=text),
    obj(type="text", media_type=one(["text/plain", "text/csv"]), data=text),
    obj(type="url", url=url),
    obj(type="file", file_id=text),
    obj(type="content"),
)
block = st.one_of(
    obj(type="text", text=text),
    obj({"title": maybe}, type=one(["image", "document"]), source=source),
    obj({"signature": maybe}, type="thinking", thinking=text),
    obj(type="redacted_thinking", data=text),
    obj(type=one(["tool_use", "server_tool_use"]), id=text, name=text, input=mappings),
)
result_keys = {"content": maybe | few(block), "is_error": one([True, False, None])}
result = obj(result_keys, type="tool_result", tool_use_id=text)
anthropic = few(obj({"content": maybe | few(block, result) | few(result)}, role=role))

HISTORIES = {"openai_chat": chat, "openai_responses": responses, "anthropic": anthropic}


def wreck(value):
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            wreck(item)
        value.clear()


@pytest.mark.parametrize("name", FORMATS)
@settings(max_examples=250 if LONG else 100)
@given(data=st.data())
def test_any_history_comes_back_equal_and_shares_nothing(name, data):
    module, original = FORMATS[name], data.draw(HISTORIES[name])
    given_away = copy.deepcopy(original)
    messages = module.decode(given_away)
    assert given_away == original
    assert len(messages) == len(original)
    wreck(given_away)
    for target in FORMATS.values():
        wreck(target.encode(messages))
    assert module.encode(messages) == original
    assert module.encode(stored(messages)) == original


def test_tau_bench_runs(shared_data):
    runs = json.loads((shared_data / "data/tau-bench/airline.json").read_bytes())
    assert len(runs) == 100
    for run in runs:
        name, messages = decode_any(run["traj"])
        assert name == "openai_chat"
        assert FORMATS[name].encode(stored(messages)) == run["traj"]
        calls = [call for message in run["traj"] for call in message.get("tool_calls") or []]
        expected = [json.loads(call["function"]["arguments"]) for call in calls]
        for module in FORMATS.values():
            translated = module.decode(module.encode(messages))
            assert [call.arguments for message in translated for call in message.tool_calls] == expected


@pytest.mark.parametrize("name", FORMATS)
def test_provider_samples(shared_data, name):
    paths = sorted((shared_data / "samples/frameworks").glob(f"{name}_*.json"))
    assert paths
    for path in paths:
        sample = json.loads(path.read_bytes())
        detected, messages = decode_any(sample)
        assert detected == name
        assert FORMATS[name].encode(stored(messages)) == sample
        assert "UnknownPart" not in repr(messages)
