"""Tool arguments, which OpenAI sends as text, to a dict and back to the same text."""

import json
import re
from copy import deepcopy
from typing import Any

from agentstate.formats._reading import Json, field, optional
from agentstate.formats._residue import Residue
from agentstate.records.parts import ToolCall
from agentstate.records.values import check_storable

_STYLES: dict[str, Json] = {
    "": {"separators": (",", ":"), "ensure_ascii": False},
    "ascii": {"separators": (",", ":")},
    "spaced": {"ensure_ascii": False},
    "spaced_ascii": {},
    "indented": {"indent": 2, "ensure_ascii": False},
    "indented_ascii": {"indent": 2},
}
# An escaped backslash and a whole pair are matched only to step over them.
_LONE_ESCAPE = re.compile(r"\\\\|\\ud[89ab]\w\w\\ud[c-f]\w\w|(\\ud[89a-f][0-9a-f]{2})", re.IGNORECASE)


def dump(value: object, style: str = "") -> str:
    """JSON text, compact unless another style is named."""
    return json.dumps(value, **_STYLES.get(style, _STYLES[""]))


def parse(text: str) -> Any:
    """The value of JSON text, or None if it has none that can be stored in a part."""
    try:
        value = json.loads(text)
        check_storable([value], "arguments")
    except (ValueError, RecursionError):
        return None
    return value


def sendable(arguments: str | Json | None) -> str:
    """Arguments as a request needs them: text, in which no escape stands for a lone surrogate."""
    text = arguments if isinstance(arguments, str) else dump(arguments or {})
    return _LONE_ESCAPE.sub(lambda found: "\\ufffd" if found[1] else found[0], text)


def read_call(residue: Residue, call_id: str, raw: Json, path: str) -> ToolCall:
    """The call in an object with a `name` and `arguments`."""
    name, text = field(raw, "name", path, str), optional(raw, "arguments", path, str, dict)
    if text is None:
        return ToolCall(call_id, name)
    if isinstance(text, dict):  # Some compatible servers send the object itself.
        return residue.note(ToolCall(call_id, name, text), style="object")
    arguments = parse(text)
    if not isinstance(arguments, dict):
        return ToolCall(call_id, name, invalid_arguments=text)
    style = next((style for style in _STYLES if dump(arguments, style) == text), None)
    return residue.note(ToolCall(call_id, name, arguments), style=style, arguments=style is None and text)


def write_call(residue: Residue, call: ToolCall) -> Json:
    """The inverse of `read_call`. The original text is used only while it still means `call.arguments`."""
    hints = residue.of(call)
    arguments: str | Json
    if call.invalid_arguments is not None and not call.arguments:
        arguments = call.invalid_arguments
    elif hints.get("style") == "object":
        arguments = deepcopy(call.arguments)
    else:
        arguments = dump(call.arguments, hints.get("style", ""))
        # Compared as text, because True == 1 in Python.
        if "arguments" in hints and dump(parse(hints["arguments"])) == arguments:
            arguments = hints["arguments"]
    return {"name": call.name, "arguments": arguments}


def read_custom_call(call_id: str, raw: Json, path: str) -> ToolCall:
    """A call to a custom tool, whose input is free text. That becomes the one argument, `input`."""
    return ToolCall(call_id, field(raw, "name", path, str), {"input": field(raw, "input", path, str)})


def write_custom_call(call: ToolCall) -> Json:
    """The inverse of `read_custom_call`."""
    text = call.arguments.get("input")
    is_text = isinstance(text, str) and len(call.arguments) == 1
    return {"name": call.name, "input": text if is_text else dump(call.arguments)}
