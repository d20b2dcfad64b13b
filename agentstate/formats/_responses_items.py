"""The Responses items that are one part each (reasoning, calls, outputs), and the content blocks."""

from copy import deepcopy

from agentstate.formats import _arguments
from agentstate.formats._content import Blocks, image_url, inline_data, split_url, without_none
from agentstate.formats._reading import Json, field, objects, optional
from agentstate.formats._residue import Residue, difference, patched
from agentstate.records.parts import File, Image, Part, Text, Thinking, ToolCall, ToolResult, UnknownPart

RESIDUE = Residue("openai_responses")

# Tools that OpenAI defines and the client runs, with the keys that hold their arguments.
_BUILT_IN = {
    "computer_call": ("action", "actions"),
    "shell_call": ("action",),
    "local_shell_call": ("action",),
    "apply_patch_call": ("operation",),
}
CALLS = ("function_call", "custom_tool_call", *_BUILT_IN)
_OUTPUTS = tuple(f"{kind}_output" for kind in CALLS)
_PARAGRAPH = "\n\n"


def read_part(raw: Json, kind: str | None, path: str) -> Part:
    """The part for any item but a message."""
    if kind == "reasoning":
        thinking = _read_reasoning(raw, path)
        return RESIDUE.keep(thinking, _write_reasoning(thinking), raw)
    if kind in CALLS:
        call = _read_call(raw, path)
        return RESIDUE.keep(call, _write_call(call), raw)
    if kind in _OUTPUTS:
        result = _read_output(raw, path)
        return RESIDUE.keep(result, _write_output(result), raw)
    return RESIDUE.note(UnknownPart(raw, RESIDUE.format), item=True)


def write_part(part: Part) -> Json | None:
    """The item for a part, if it is one by itself."""
    match part:
        case Thinking() if RESIDUE.of(part):  # Reasoning cannot be sent without its item's id.
            return RESIDUE.restore(part, _write_reasoning(part))
        case ToolCall():
            return RESIDUE.restore(part, _write_call(part))
        case ToolResult():
            return RESIDUE.restore(part, _write_output(part))
        case UnknownPart() if RESIDUE.of(part).get("item"):
            item: Json = deepcopy(part.data)
            return item
    return None


def _read_reasoning(raw: Json, path: str) -> Thinking:
    # Open-weight models give their reasoning in `content`, and no summary.
    key = "content" if not raw.get("summary") and raw.get("content") else "summary"
    listed = objects(optional(raw, key, path, list) or [], f"{path}.{key}")
    texts = [field(piece, "text", at, str) for piece, at in listed]
    thinking = Thinking(_PARAGRAPH.join(texts), optional(raw, "encrypted_content", path, str), "openai")
    RESIDUE.note(thinking, key=key)
    if listed and _write_reasoning(thinking)[key] != raw[key]:
        pieces = [
            {"length": len(piece["text"]), **difference(_piece(key, piece["text"]), piece)}
            for piece, _ in listed
        ]
        RESIDUE.note(thinking, pieces=pieces)
    return thinking


def _piece(key: str, text: str) -> Json:
    return {"type": "summary_text" if key == "summary" else "reasoning_text", "text": text}


def _write_reasoning(thinking: Thinking) -> Json:
    hints = RESIDUE.of(thinking)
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
        return _arguments.read_call(RESIDUE, call_id, raw, path)
    if kind == "custom_tool_call":
        return RESIDUE.note(_arguments.read_custom_call(call_id, raw, path), kind=kind)
    arguments = {key: raw[key] for key in _BUILT_IN[kind] if key in raw}
    return RESIDUE.note(ToolCall(call_id, kind.removesuffix("_call"), arguments), kind=kind)


def _write_call(call: ToolCall) -> Json:
    kind = RESIDUE.of(call).get("kind", "function_call")
    if kind == "function_call":
        body = _arguments.write_call(RESIDUE, call)
    elif kind == "custom_tool_call":
        body = _arguments.write_custom_call(call)
    else:
        body = deepcopy(call.arguments)
    return {"type": kind, "call_id": call.id, **body}


def call_id_key(kind: str) -> str:
    """The key under which this kind of output names its call."""
    return "id" if kind == "local_shell_call_output" else "call_id"


def _read_output(raw: Json, path: str) -> ToolResult:
    kind = raw["type"]
    id_key = "call_id" if "call_id" in raw else call_id_key(kind)
    result = ToolResult(optional(raw, id_key, path, str) or "")
    if kind == "computer_call_output":
        result.content = [_read_image(field(raw, "output", path, dict), f"{path}.output")]
    elif kind == "shell_call_output":
        result.content = _arguments.dump(field(raw, "output", path, list))
    else:
        result.content = BLOCKS.read(raw, "output", path, "result")
    if kind == "function_call_output":
        result.name = optional(raw, "name", path, str)
        return result
    result.is_error = kind == "apply_patch_call_output" and raw.get("status") == "failed"
    return RESIDUE.note(result, kind=kind, id_key=id_key != "call_id" and id_key)


def _write_output(result: ToolResult) -> Json:
    hints = RESIDUE.of(result)
    kind = hints.get("kind", "function_call_output")
    item: Json = {"type": kind, hints.get("id_key", "call_id"): result.call_id}
    if kind == "computer_call_output":
        image = next((part for part in result.parts if isinstance(part, Image)), Image())
        return item | {"output": {"type": "computer_screenshot", **_image_fields(image)}}
    if kind == "shell_call_output":
        return item | {"output": _shell_output(result)}
    if kind == "apply_patch_call_output":
        item["status"] = "failed" if result.is_error else "completed"
    name = result.name if kind == "function_call_output" else None
    return item | without_none(name=name, output=BLOCKS.write_result(result.content))


def _shell_output(result: ToolResult) -> list[Json]:
    output = _arguments.parse(result.text)
    if isinstance(output, list):
        return output
    outcome = {"type": "exit", "exit_code": int(result.is_error)}
    return [{"stdout": result.text, "stderr": "", "outcome": outcome}]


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


BLOCKS = Blocks(RESIDUE, _read_block, _write_block, _fits)
