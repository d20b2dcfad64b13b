"""The `contents` of Gemini's generateContent."""

import re
from collections.abc import Callable, Iterable, Mapping
from itertools import groupby
from typing import Any

from agentstate.context.turns import FAILED
from agentstate.context.valid import Repair
from agentstate.errors import FormatError
from agentstate.formats import _attachments
from agentstate.formats._content import (
    KeyedBlocks,
    Residue,
    as_json,
    dump,
    encode_each,
    media_type,
    parse,
    speaker,
    split_url,
    with_bytes,
    without_none,
)
from agentstate.formats._fields import (
    Json,
    counts,
    each_of,
    field,
    inclusive_usage,
    optional,
    own_object,
    refusal,
    usage_in,
)
from agentstate.formats._request import RequestBuilder
from agentstate.records.entries import Message, Role, Usage
from agentstate.records.parts import (
    File,
    Image,
    Media,
    Part,
    Text,
    Thinking,
    ToolCall,
    ToolResult,
    UnknownPart,
)
from agentstate.records.values import copied

__all__ = ["decode", "encode", "to_request"]

_PROVIDER = "gemini"
_RESIDUE = Residue("gemini")
_ROLES: dict[str | None, Role] = {"model": "assistant", "system": "system"}
_ROLES |= dict.fromkeys(("user", "function", "tool", None), "user")
_SIGNATURE = "thought_signature"
_UNSIGNED = "skip_thought_signature_validator"  # Google's placeholder, for a call that another model made.
_BESIDE = (_SIGNATURE, "media_resolution", "video_metadata")  # What a request takes beside a part's content.
_OPAQUE = ("text", "file_data", "executable_code", "code_execution_result", "tool_call", "tool_response")
_MEDIA = ("image/png", "image/jpeg", "image/webp", "application/pdf", "audio/", "video/", "text/")
_URL_SAFE = str.maketrans("+/", "-_")


def decode(data: object) -> list[Message]:
    """Decode Gemini's contents into one `Message` each. A call with no id gets its tool's name for one.

    `data` is a content, a list of them, a request or a response, as SDK objects or as dicts in snake or camel
    case. Raises `FormatError`, with the path of the value at fault, if it is not in this format.
    """
    binary: set[str] = set()
    data, path, items = as_json(data, binary), "data", []
    if isinstance(data, dict) and "contents" in data:
        config = data["config"] if isinstance(data.get("config"), dict) else data
        if system := config.get(_key(config, "system_instruction")):
            items.append((_as_content(system) | {"role": "system"}, "system_instruction"))
        data, path = data["contents"], "contents"
    listed = (
        [(each, f"{path}[{at}]") for at, each in enumerate(data)]
        if isinstance(data, list)
        else [(data, path)]
    )
    items += [(_as_content(each) if path == "contents" else each, at) for each, at in listed]
    messages = [_read(own_object(item, at), at) for item, at in items]
    return [_RESIDUE.note(message, binary=sorted(binary)) for message in messages]


def encode(messages: Iterable[Message]) -> list[dict[str, Any]]:
    """Encode `messages` as Gemini's contents. System messages stay in place, with the role "system".

    What `decode` gave comes back exactly, and others are translated, less what the format lacks. Raises
    `InvalidValue` if one is not a `Message`, or has a field that cannot be encoded.
    """
    names: dict[str, str] = {}

    def write(message: Message) -> list[Json]:
        names.update((call.id, call.name) for call in message.tool_calls)
        written = _write_content(message)
        for block in written["parts"]:
            if isinstance(result := block.get("function_response"), dict) and "name" not in result:
                result["name"] = names.get(result.get("id", ""), "unknown")
        if message.parts and not written["parts"]:
            return []
        return [with_bytes(_RESIDUE.restore(message, written), _RESIDUE.of(message).get("binary", ()))]

    return encode_each(messages, write)


def to_request(
    messages: Iterable[Message], *, on_repair: Callable[[Repair], object] | None = None
) -> dict[str, Any]:
    """Build `contents` for `generate_content`, and a `config` with any system prompt, valid whatever the history.

    `messages`, `on_repair` and the errors are as in `anthropic.to_request`.
    """
    return Builder().build(messages, on_repair)


def claims(item: Mapping[str, Any]) -> bool:
    """Whether an item is a content or a response."""
    parts = item.get("parts")
    if not isinstance(parts, list) or "kind" in item:
        return isinstance(item.get("candidates"), list)
    return "role" in item and all(isinstance(part, Mapping) and "type" not in part for part in parts)


def _camel(name: str) -> str:
    return re.sub("_([a-z])", lambda found: found[1].upper(), name)


def _key(raw: Json, name: str) -> str:
    """A field's name as an object spells it."""
    return _camel(name) if "_" in name and _camel(name) in raw else name


def _as_content(value: Any) -> Any:
    return {"role": "user", "parts": [{"text": value}]} if isinstance(value, str) else value


def _read(raw: Json, path: str) -> Message:
    if "candidates" not in raw and _key(raw, "prompt_feedback") not in raw:
        return _read_content(raw, path)
    if len(candidates := each_of(raw, "candidates", path)) > 1:
        raise FormatError(
            f"{path}.candidates has {len(candidates)} candidates, not 1; decode the content of one"
        )
    [(candidate, at)] = candidates or [({}, path)]
    content = optional(candidate, "content", at, dict) or {}
    message = _read_content({"parts": []} | content | {"role": "model"}, f"{at}.content")
    message.model, message.provider = optional(raw, _key(raw, "model_version"), path, str), _PROVIDER
    message.stop_reason = optional(candidate, _key(candidate, "finish_reason"), at, str)
    message.usage = usage_in(raw, _key(raw, "usage_metadata"), _read_usage)
    return message


def _read_usage(raw: Json, path: str) -> Usage:
    names = ("prompt", "tool_use_prompt", "candidates", "thoughts", "cached_content")
    prompt, tools, said, thought, cached = counts(raw, path, *(_key(raw, f"{n}_token_count") for n in names))
    return inclusive_usage(prompt + tools, said + thought, cached, 0)


def _read_content(raw: Json, path: str) -> Message:
    if (role := _ROLES.get(optional(raw, "role", path, str))) is None:
        raise refusal(f"{path}.role", "user or model", raw["role"])
    field(raw, "parts", path, list, type(None))
    message = Message(role, _BLOCKS.read(raw, "parts", path, role))
    if role == "user" and 0 < len(message.tool_results) == len(message.parts):
        message.role = "tool"
    return _RESIDUE.keep(message, _write_content(message), raw)


def _write_content(message: Message) -> Json:
    place = speaker(message)
    return {
        "role": "model" if place == "assistant" else place,
        "parts": _BLOCKS.write_parts(message.parts, place),
    }


def _read_block(raw: Json, path: str) -> Part | None:
    for name, read in (
        ("function_call", _read_call),
        ("function_response", _read_result),
        ("inline_data", _read_media),
    ):
        if inner := optional(raw, key := _key(raw, name), path, dict):
            return _RESIDUE.note(read(inner, f"{path}.{key}"), camel=key != name)
    # A stream may end with a signature on an empty text. As an unknown part, that stays in the view.
    if not (text := optional(raw, "text", path, str)) or (not text.strip() and _signature(raw)):
        return None
    if raw.get("thought") is not True:
        return Text(text)
    key = _key(raw, _SIGNATURE)
    return _RESIDUE.note(Thinking(text, optional(raw, key, path, str), _PROVIDER), camel=key != _SIGNATURE)


def _signature(raw: Json) -> object:
    return raw.get(_key(raw, _SIGNATURE))


def _read_call(raw: Json, path: str) -> Part:
    id, name = optional(raw, "id", path, str), field(raw, "name", path, str)
    return _RESIDUE.note(
        ToolCall(id or name, name, optional(raw, "args", path, dict) or {}), no_id=not id, own=True
    )


def _read_result(raw: Json, path: str) -> Part:
    id, name = optional(raw, "id", path, str), field(raw, "name", path, str)
    response = optional(raw, "response", path, dict) or {}
    key = next(iter(response)) if len(response) == 1 else None
    key = key if key in ("output", "result", "error") and isinstance(response[key], str) else "json"
    text = dump(response) if key == "json" else response[key]
    media = _BLOCKS.read(raw, "parts", path, "result")
    content = [Text(text), *media] if media and isinstance(media, list) else text
    result = ToolResult(id or name, content, bool(response.get("error")) or key == "error", name)
    return _RESIDUE.note(result, no_id=not id, key=key)


def _read_media(raw: Json, path: str) -> Part:
    data, kind = field(raw, "data", path, str), optional(raw, _key(raw, "mime_type"), path, str)
    is_url_safe = not re.search("[+/]", data) and bool(re.search("[-_]", data))
    standard = data.replace("-", "+").replace("_", "/") if is_url_safe else data
    part = (Image if (kind or "").startswith("image/") else File)(data=standard, media_type=kind)
    return _RESIDUE.note(part, url_safe=is_url_safe)


def _write_block(part: Part, place: str, hints: Json | None = None) -> Json | None:
    hints = _RESIDUE.of(part) if hints is None else hints
    spelled = _camel if hints.get("camel") else str
    match part:
        case Text():
            return {"text": part.text}
        case Thinking():
            return without_none(text=part.text, thought=True, **{spelled(_SIGNATURE): part.signature})
        case ToolCall():
            id = None if hints.get("no_id") else part.id
            return {
                spelled("function_call"): without_none(id=id, name=part.name, args=copied(part.arguments))
            }
        case ToolResult():
            others = _BLOCKS.write_parts(
                [each for each in part.parts if not isinstance(each, Text)], "result"
            )
            id, response = None if hints.get("no_id") else part.call_id, _response(part, hints.get("key"))
            fields = without_none(id=id, name=part.name, response=response, parts=others or None)
            return {spelled("function_response"): fields}
        case Image() | File() if data := _attachments.inline(part):
            data = data.translate(_URL_SAFE) if hints.get("url_safe") else data
            return {spelled("inline_data"): without_none(data=data, **{spelled("mime_type"): _kind(part)})}
    return None


def _response(result: ToolResult, key: str | None) -> Json:
    if key == "json" and isinstance(value := parse(result.text), dict):
        return value
    if key in (None, "json"):
        return {"error": result.text or FAILED} if result.is_error else {"output": result.text}
    return {key: result.text}


def _kind(part: Media) -> str | None:
    return media_type(part) or split_url(part.url).get("media_type")


def _fits(part: Part, place: str) -> bool:
    match part:
        case Text():
            return True
        case ToolCall():
            return place == "assistant"
        case ToolResult():
            return place == "user"
        case Thinking():
            return place == "assistant" and part.provider == _PROVIDER
        case Media():
            return place != "system" and (_kind(part) or "").startswith(_MEDIA)
        case UnknownPart():
            names = [name for name in _OPAQUE if part.data.get(_key(part.data, name)) is not None]
            return place in ("user", "assistant") and bool(
                names and (names != ["text"] or _signature(part.data))
            )
    return False


_BLOCKS = KeyedBlocks(_RESIDUE, _read_block, _write_block, _fits)


# What the API asks of a request, beyond a valid view.


class Builder(RequestBuilder):
    """Builds the `contents` of one request, in snake case."""

    key = "contents"
    foreign_file_ids = ""
    limits = _attachments.Limits(19_000_000, 19_000_000, 3600)
    needs_filenames = False
    blocks = _BLOCKS

    def write(self, view: list[Message]) -> Json:
        """The request, in which each turn of calls is followed by one turn of their results, in their order."""
        start = next(index for index, message in enumerate(view) if message.role != "system")
        contents: list[Json] = []
        calls: list[ToolCall] = []
        for role, run in groupby(view[start:], lambda message: message.role):
            messages = [*run]
            parts = [part for message in messages for part in message.parts]
            if role == "system":
                self.report("turn", messages[0], "gave a later system message as the user's")
            if role == "tool":
                results = {part.call_id: part for part in parts if isinstance(part, ToolResult)}
                blocks = [_answer(call, results[call.id]) for call in calls]
            else:
                calls, blocks = [part for part in parts if isinstance(part, ToolCall)], [*map(_sent, parts)]
                first = next((block for block in blocks if "function_call" in block), None)
                if first and not first.get(_SIGNATURE):
                    first[_SIGNATURE] = _UNSIGNED
            contents.append({"role": "model" if role == "assistant" else "user", "parts": blocks})
        system = "\n\n".join(message.text for message in view[:start])
        return ({"config": {"system_instruction": system}} if system else {}) | {"contents": contents}


def _id_hints(call: ToolCall) -> Json:
    """Only an id that Gemini gave goes back to it."""
    hints = _RESIDUE.of(call)
    return {"no_id": hints.get("no_id") or not hints.get("own")}


def _sent(part: Part) -> Json:
    names: tuple[str, ...]
    if isinstance(part, UnknownPart):
        given, names, block = part.data, (*_OPAQUE, *_BESIDE), {}
    else:
        given, names = _RESIDUE.of(part).get("add", {}), _BESIDE
        block = _write_block(part, "", _id_hints(part) if isinstance(part, ToolCall) else {}) or {}
    return without_none(**{name: copied(given.get(_key(given, name))) for name in names}) | block


def _answer(call: ToolCall, result: ToolResult) -> Json:
    media = [_sent(each) for each in result.parts if isinstance(each, Media)]
    id = None if _id_hints(call)["no_id"] else call.id
    response = _response(result, _RESIDUE.of(result).get("key"))
    return {"function_response": without_none(id=id, name=call.name, response=response, parts=media or None)}
