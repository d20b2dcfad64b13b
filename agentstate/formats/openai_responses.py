"""The `input` and `output` items of OpenAI's Responses API. Each item is one message."""

import hashlib
from collections.abc import Callable, Iterable, Mapping
from copy import deepcopy
from typing import Any

from msgspec.structs import replace

from agentstate.context import links, turns
from agentstate.context.valid import Repair, with_parts
from agentstate.errors import FormatError
from agentstate.formats._content import (
    Blocks,
    Residue,
    difference,
    dump,
    encode_each,
    image_url,
    inline_data,
    is_refusal,
    parse,
    patched,
    read_custom_call,
    sendable,
    speaker,
    split_url,
    without_none,
    write_custom_call,
)
from agentstate.formats._fields import (
    Json,
    each_of,
    field,
    mappings,
    openai_usage,
    optional,
    read_items,
    read_role,
    stamp,
)
from agentstate.formats._keys import RESPONSES
from agentstate.formats._request import RequestBuilder, with_error_marked
from agentstate.records.entries import Message
from agentstate.records.json_text import well_formed
from agentstate.records.parts import (
    File,
    Image,
    Part,
    Text,
    Thinking,
    ToolCall,
    ToolResult,
    UnknownPart,
    as_parts,
)

__all__ = ["decode", "encode", "to_request"]
_RESIDUE = Residue("openai_responses")
# Tools that OpenAI defines and the client runs, with the keys that hold their arguments.
_BUILT_IN = {
    "computer_call": ("action", "actions"),
    "shell_call": ("action",),
    "local_shell_call": ("action",),
    "apply_patch_call": ("operation",),
}
_CALLS = ("function_call", "custom_tool_call", *_BUILT_IN)
_OUTPUTS = tuple(f"{kind}_output" for kind in _CALLS)
# These calls must have an id. In place of one that is tied to missing reasoning, they get a new one.
_ID_PREFIXES = {"computer_call": "cu_", "local_shell_call": "lsh_"}
_PARAGRAPH = "\n\n"
_TEXT_OUTPUTS = ("local_shell_call_output", "apply_patch_call_output")

# Required even when they are null.
_NULLABLE = {"code_interpreter_call": ("code", "outputs"), "image_generation_call": ("result",)}


def decode(data: object) -> list[Message]:
    """As `anthropic.decode`, for `data` that is a Responses item, a list of them, a request or a response."""
    messages = []
    for raw, path in read_items(data, "input", "instructions"):
        is_response = "output" in raw and not raw.keys() & {"type", "role"}
        messages += _read_response(raw, path) if is_response else [_read_item(raw, path)]
    return messages


def encode(messages: Iterable[Message]) -> list[dict[str, Any]]:
    """As `anthropic.encode`, but writes `messages` as Responses items."""
    return encode_each(messages, _write_items)


def to_request(
    messages: Iterable[Message], *, on_repair: Callable[[Repair], object] | None = None
) -> dict[str, Any]:
    """Build the keyword argument `input` for `responses.create`, valid whatever the history.

    `messages`, `on_repair` and the errors are as in `anthropic.to_request`.
    """
    return Builder().build(messages, on_repair)


def claims(item: Mapping[str, Any]) -> bool:
    """Whether an item has a sign of this format, apart from its blocks."""
    if item.get("type") == "message" and "usage" in item:  # Anthropic's response.
        return False
    if "role" not in item:
        return is_item(item) or isinstance(item.get("output"), list)
    has_text = any(block.get("type") == "text" for block in mappings(item.get("content")))
    return item.get("type") == "message" and not has_text


def claims_block(kind: str) -> bool:
    """Whether no other provider has this type of content block."""
    return kind in ("input_text", "output_text", "input_image", "input_file")


def is_item(item: Mapping[str, Any]) -> bool:
    """Whether this is an item without a role. A `type` is not enough: frameworks' messages have one too."""
    kind = str(item.get("type"))
    return kind in ("reasoning", "item_reference", "compaction") or kind.endswith(("_call", "_output"))


def _read_response(raw: Json, path: str) -> list[Message]:
    output = each_of(raw, "output", path, required=True)
    # A response with no output still took tokens. The message that records them encodes to no item.
    messages = [_read_item(item, at) for item, at in output] or [Message("assistant", [])]
    details = optional(raw, "incomplete_details", path, dict) or {}
    reason = optional(details, "reason", f"{path}.incomplete_details", str) or optional(
        raw, "status", path, str
    )
    return stamp(messages, raw, path, "openai", reason, openai_usage("input_tokens", "output_tokens"))


def _read_item(raw: Json, path: str) -> Message:
    kind = optional(raw, "type", path, str)
    if kind == "message" or (kind is None and "role" in raw):
        return _read_message(raw, path)
    if kind is None and "id" not in raw:  # An id alone refers to an item that the server holds.
        raise FormatError(f"{path} has no type, role or id")
    part = _read_part(raw, kind, path)
    return Message("tool" if (kind or "").endswith(("_output", "_response")) else "assistant", [part])


def _read_message(raw: Json, path: str) -> Message:
    role = read_role(raw, path)
    message = Message(role, _BLOCKS.read(raw, "content", path, role))
    _RESIDUE.note(message, list=role == "assistant" and isinstance(message.content, list))
    return _RESIDUE.keep(message, _write_message(message, message.content), raw)


def _write_message(message: Message, content: str | list[Part]) -> Json:
    role = speaker(message)
    if _RESIDUE.of(message).get("list"):
        return {"role": role, "content": _BLOCKS.write(as_parts(content), role)}
    if role == "assistant" and isinstance(content, list):
        # Output blocks belong to an item with a server's id. Without one, an assistant's text is a string.
        content = "\n".join([part.text for part in content if isinstance(part, Text) and part.text])
    return {"role": role, "content": _BLOCKS.write(content, role)}


def _write_items(message: Message) -> list[Json]:
    if isinstance(message.content, str) or not message.content:
        if message.content == [] and message.role == "assistant" and not _RESIDUE.of(message):
            return []
        return [_RESIDUE.restore(message, _write_message(message, message.content))]
    items: list[Json] = []
    restored = False
    content: list[Part] = []
    for index, part in enumerate(message.content, 1):
        if (item := _write_part(part)) is None:
            content.append(part)
        if content and (item is not None or index == len(message.content)):
            if (written := _write_message(message, content))["content"]:
                # The residue holds the item's id, which only one item may have.
                items.append(written if restored else _RESIDUE.restore(message, written))
                restored = True
            content = []
        if item is not None:
            items.append(item)
    return items


# The items that are one part each: reasoning, calls and outputs.


def _read_part(raw: Json, kind: str | None, path: str) -> Part:
    """The part for any item but a message."""
    if kind == "reasoning":
        thinking = _read_reasoning(raw, path)
        return _RESIDUE.keep(thinking, _write_reasoning(thinking), raw)
    if kind in _CALLS:
        call = _read_call(raw, path)
        return _RESIDUE.keep(call, _write_call(call), raw)
    if kind in _OUTPUTS:
        result = _read_output(raw, path)
        return _RESIDUE.keep(result, _write_output(result), raw)
    return _RESIDUE.note(_RESIDUE.unknown(raw), item=True)


def _write_part(part: Part) -> Json | None:
    """The item for a part, if it is one by itself."""
    if isinstance(part, Text):
        return None
    if isinstance(part, ToolCall):
        return _RESIDUE.restore(part, _write_call(part))
    if isinstance(part, ToolResult):
        return _RESIDUE.restore(part, _write_output(part))
    if isinstance(part, Thinking) and _RESIDUE.of(part):  # Reasoning cannot be sent without its item's id.
        return _RESIDUE.restore(part, _write_reasoning(part))
    return deepcopy(part.data) if isinstance(part, UnknownPart) and _RESIDUE.of(part).get("item") else None


def _read_reasoning(raw: Json, path: str) -> Thinking:
    # Open-weight models give their reasoning in `content`, and no summary.
    key = "content" if not raw.get("summary") and raw.get("content") else "summary"
    listed = each_of(raw, key, path)
    texts = [field(piece, "text", at, str) for piece, at in listed]
    thinking = Thinking(_PARAGRAPH.join(texts), optional(raw, "encrypted_content", path, str), "openai")
    _RESIDUE.note(thinking, key=key)
    if listed and _write_reasoning(thinking)[key] != raw[key]:
        pieces = [
            {"length": len(piece["text"]), **difference(_piece(key, piece["text"]), piece)}
            for piece, _ in listed
        ]
        _RESIDUE.note(thinking, pieces=pieces)
    return thinking


def _piece(key: str, text: str) -> Json:
    return {"type": "summary_text" if key == "summary" else "reasoning_text", "text": text}


def _write_reasoning(thinking: Thinking) -> Json:
    hints = _RESIDUE.of(thinking)
    key, start, pieces = hints.get("key", "summary"), 0, []
    for shape in hints.get("pieces", ()):
        pieces.append(patched(_piece(key, thinking.text[start : start + shape["length"]]), shape))
        start += shape["length"] + len(_PARAGRAPH)
    if _PARAGRAPH.join(piece["text"] for piece in pieces) != thinking.text:
        pieces = [_piece(key, thinking.text)] if thinking.text else []
    return without_none(type="reasoning", summary=[], encrypted_content=thinking.signature) | {key: pieces}


def _read_call(raw: Json, path: str) -> ToolCall:
    kind, call_id = raw["type"], field(raw, "call_id", path, str)
    if kind == "function_call":
        return _RESIDUE.read_call(call_id, raw, path)
    if kind == "custom_tool_call":
        return _RESIDUE.note(read_custom_call(call_id, raw, path), kind=kind)
    arguments = {key: raw[key] for key in _BUILT_IN[kind] if key in raw}
    return _RESIDUE.note(ToolCall(call_id, kind.removesuffix("_call"), arguments), kind=kind)


def _write_call(call: ToolCall) -> Json:
    kind = _RESIDUE.of(call).get("kind", "function_call")
    if kind == "function_call":
        body = _RESIDUE.write_call(call)
    elif kind == "custom_tool_call":
        body = write_custom_call(call)
    else:
        body = deepcopy(call.arguments)
    return {"type": kind, "call_id": call.id, **body}


def _call_id_key(kind: str) -> str:
    """The key under which this kind of output names its call."""
    return "id" if kind == "local_shell_call_output" else "call_id"


def _read_output(raw: Json, path: str) -> ToolResult:
    kind = raw["type"]
    id_key = "call_id" if "call_id" in raw else _call_id_key(kind)
    result = ToolResult(optional(raw, id_key, path, str) or "")
    if kind == "computer_call_output":
        result.content = [_read_image(field(raw, "output", path, dict), f"{path}.output")]
    elif kind == "shell_call_output":
        result.content = dump(field(raw, "output", path, list))
    else:
        result.content = _BLOCKS.read(raw, "output", path, "result")
    if kind == "function_call_output":
        result.name = optional(raw, "name", path, str)
        return result
    result.is_error = kind == "apply_patch_call_output" and raw.get("status") == "failed"
    return _RESIDUE.note(result, kind=kind, id_key=id_key != "call_id" and id_key)


def _write_output(result: ToolResult) -> Json:
    hints = _RESIDUE.of(result)
    kind = hints.get("kind", "function_call_output")
    item: Json = {"type": kind, hints.get("id_key", "call_id"): result.call_id}
    if kind == "computer_call_output":
        image = next((part for part in result.parts if isinstance(part, Image)), Image())
        return item | {"output": {"type": "computer_screenshot", **_image_fields(image)}}
    if kind == "shell_call_output":
        return item | {"output": _shell_output(result)}
    if kind == "apply_patch_call_output":
        item["status"] = "failed" if result.is_error else "completed"
    elif kind == "function_call_output" and result.name is not None:
        item["name"] = result.name
    item["output"] = _BLOCKS.write_result(result.content)
    return item


def _shell_output(result: ToolResult) -> list[Json]:
    output = parse(result.text)
    if isinstance(output, list):
        return output
    outcome = {"type": "exit", "exit_code": int(result.is_error)}
    return [{"stdout": result.text, "stderr": "", "outcome": outcome}]


# Content blocks.


def _read_image(raw: Json, path: str) -> Image:
    return Image(
        **split_url(optional(raw, "image_url", path, str)), file_id=optional(raw, "file_id", path, str)
    )


def _image_fields(image: Image) -> Json:
    return without_none(image_url=image_url(image), file_id=image.file_id)


def _read_block(raw: Json, path: str) -> Part | None:
    match raw["type"]:
        case "input_text" | "output_text":
            return Text(field(raw, "text", path, str))
        case "input_image":
            return _read_image(raw, path)
        case "input_file":
            return File(
                **split_url(optional(raw, "file_data", path, str), "data"),
                url=optional(raw, "file_url", path, str),
                file_id=optional(raw, "file_id", path, str),
                filename=optional(raw, "filename", path, str),
            )
    return None


def _write_block(part: Part, place: str) -> Json | None:
    match part:
        case Text() if place == "assistant":
            return {"type": "output_text", "text": part.text, "annotations": []}
        case Text():
            return {"type": "input_text", "text": part.text}
        case Image() if fields := _image_fields(part):
            return {"type": "input_image", **fields, "detail": "auto"}
        case File() if fields := without_none(
            file_data=inline_data(part), file_url=part.url, file_id=part.file_id
        ):
            return without_none(type="input_file", **fields, filename=part.filename)
    return None


def _fits(part: Part, place: str) -> bool:
    return isinstance(part, Text) or place != "assistant"


_BLOCKS = Blocks(_RESIDUE, _read_block, _write_block, _fits)


# What the API asks of a request, beyond a valid view.


class Builder(RequestBuilder):
    """Builds the `input` of one request."""

    key = "input"
    foreign_file_ids = "file_"
    blocks = _BLOCKS

    def carries(self, part: Part, place: str) -> bool:
        """Only its own reasoning, and items only where they can stand by themselves."""
        if isinstance(part, Thinking):
            return links.leads_items(part)
        if isinstance(part, UnknownPart) and _RESIDUE.of(part).get("item"):
            return place in ("user", "assistant")
        if isinstance(part, UnknownPart) and place == "assistant" and not is_refusal(part):
            return False
        is_audio = isinstance(part, File) and (part.media_type or "").startswith("audio/")
        return not is_audio and super().carries(part, place)

    def adapt(self, messages: list[Message]) -> list[Message]:
        """Also leaves out the items that cannot do without their id, where that id cannot be sent."""
        messages = super().adapt(messages)
        seen = self.seen["adapted"]
        for index, message in enumerate(messages):
            if turns.is_plain(message):
                continue
            seen.add(well_formed(_item_id(message)))
            kept: list[Part] = []
            for part in message.parts:
                item_id = well_formed(_item_id(part))
                if item_id and item_id in seen and isinstance(part, UnknownPart):
                    self.report("content", message, f"left out a second copy of the item {item_id!r}")
                elif isinstance(part, Thinking) and (
                    not item_id
                    or item_id in seen
                    or item_id != _item_id(part)
                    or (part is message.parts[-1] and _loses_id(messages, index + 1))
                ):
                    # Unsigned, it is left out of the view, with the items that need it.
                    kept.append(replace(part, signature=None))
                else:
                    kept.append(part)
                seen.add(item_id)
            messages[index] = with_parts(message, kept)
        return messages

    def write(self, view: list[Message]) -> Json:
        """The request, with server ids only on items that follow their reasoning."""
        items: list[Json] = []
        seen = self.seen["written"]
        reasoned = False
        for message in _with_matching_outputs(view):
            by_model = message.role == "assistant"
            reasoned = reasoned and by_model
            if turns.is_plain(message):
                items += _write_items(message)
                continue
            for written in _write_items(message):
                item = _finished(written)
                unknown = RESPONSES.prune(item, "input")
                kind = item.get("type")
                reasoned = reasoned or kind == "reasoning"
                # The `id` of a local shell's output is its call's.
                if "id" in item and not (kind == "local_shell_call_output" and "call_id" not in item):
                    item_id = well_formed(str(item["id"]))
                    needs_reasoning = by_model and ("role" in item or kind in _CALLS)
                    if not item_id or item_id in seen or (needs_reasoning and not reasoned):
                        del item["id"]
                    seen.add(item_id)
                if kind in _ID_PREFIXES and "id" not in item:
                    item["id"] = (
                        _ID_PREFIXES[kind] + hashlib.sha256(item["call_id"].encode()).hexdigest()[:32]
                    )
                if item.get("role") == "assistant" and "id" not in item:
                    item = _as_input_message(item)
                if unknown or item != written:
                    self.report("content", message, "left out or mended fields that a request cannot have")
                items.append(item)
        return {"input": items}


def _item_id(record: Message | Part) -> str:
    hints = _RESIDUE.of(record)
    fields = record.data if isinstance(record, UnknownPart) and hints.get("item") else hints.get("add", {})
    return str(fields.get("id") or "")


def _loses_id(messages: list[Message], at: int) -> bool:
    """Whether there is an item at an index, and it is left out or goes without its id."""
    return any(map(_is_blank_reply, messages[at : at + 1])) or _becomes_function_call(messages, at)


def _is_blank_reply(message: Message) -> bool:
    blank = all(isinstance(part, Text) and not part.text.strip() for part in message.parts)
    return blank and message.role == "assistant" and bool(_item_id(message))


def _loses_kind(call: ToolCall, result: ToolResult | None) -> bool:
    """A computer's output can only be a screenshot. Release 0.1.0 shortened calls without their structure."""
    kind = _RESIDUE.of(call).get("kind")
    if kind == "computer_call" and not (result and any(isinstance(each, Image) for each in result.parts)):
        return True
    return kind in _BUILT_IN and "shortened" in call.arguments


def _becomes_function_call(messages: list[Message], at: int) -> bool:
    """Whether the item at an index is a built-in call that goes as a plain one, and so without its id."""
    call = next(iter(messages[at].parts), None) if at < len(messages) else None
    if not isinstance(call, ToolCall) or _RESIDUE.of(call).get("kind") not in _BUILT_IN:
        return False
    exchange = next(turns.each_exchange(messages[index] for index in range(at, len(messages))))
    results = (result for message in exchange.results for result in message.tool_results)
    return _loses_kind(call, next((result for result in results if result.call_id == call.id), None))


def _with_matching_outputs(view: list[Message]) -> list[Message]:
    """Each kind of call has its own kind of output, which a result from elsewhere does not know."""
    results = {part.call_id: part for each in view for part in each.parts if isinstance(part, ToolResult)}
    calls: dict[str, ToolCall] = {}
    matched: list[Message] = []
    for message in view:
        parts: list[Part] = []
        for part in message.parts:
            if isinstance(part, ToolResult):
                call = calls[part.call_id]
                part = _as_output(part, call) if call.extra or part.extra else with_error_marked(part)
            elif isinstance(part, ToolCall):
                if part.extra and _loses_kind(part, results[part.id]):
                    part = replace(part, extra=None)
                calls[part.id] = part
            parts.append(part)
        matched.append(with_parts(message, parts))
    return matched


def _as_output(result: ToolResult, call: ToolCall) -> ToolResult:
    kind = f"{_RESIDUE.of(call).get('kind', 'function_call')}_output"
    if _RESIDUE.of(result).get("kind", "function_call_output") != kind:
        result = _RESIDUE.note(replace(result, extra=None), kind=kind, id_key=_call_id_key(kind))
    if caller := _RESIDUE.of(call).get("add", {}).get("caller"):  # The program that is waiting for it.
        added = _RESIDUE.of(result).get("add", {}) | {"caller": caller}
        result = _RESIDUE.note(replace(result), add=added)
    if kind != "apply_patch_call_output" and not links.shell_commands(result):  # Those have a status.
        result = with_error_marked(result)
    return replace(result, content=result.text) if kind in _TEXT_OUTPUTS else result


def _finished(written: Json) -> Json:
    nullable = _NULLABLE.get(str(written.get("type")), ())
    item = {key: value for key, value in written.items() if value is not None or key in nullable}
    item.pop("created_by", None)  # Also from a type that is newer than the table of keys.
    match item.get("type"):
        case "reasoning":
            item.pop("content", None)
            item.setdefault("summary", [])
        case "function_call":
            item["arguments"] = sendable(item.get("arguments"))
        case "function_call_output" | "custom_tool_call_output" | "local_shell_call_output":
            item.setdefault("output", "")
    return item


def _as_input_message(item: Json) -> Json:
    """Output blocks and a status belong to an item with a server's id."""
    content = item["content"]
    if isinstance(content, list):
        content = "\n".join(block["refusal" if block["type"] == "refusal" else "text"] for block in content)
    return {key: value for key, value in item.items() if key != "status"} | {"content": content}
