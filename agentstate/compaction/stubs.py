"""Shortening the parts of a message that stays in view."""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from typing import Any

from msgspec.structs import replace

from agentstate.compaction.tokens import arguments_text, part_tokens
from agentstate.context import links
from agentstate.context.excerpt import excerpt
from agentstate.log.views import position_of
from agentstate.records.entries import Message, Stub
from agentstate.records.parts import Media, Part, Text, ToolCall, ToolResult, UnknownPart

_POINTER_LENGTH = 60
_MAX_DEPTH = 8
_LEAST_VALUE = 24  # A JSON value that would be cut to less is left out.
_STRUCTURE_LENGTH = 200  # What the required fields of a hosted block may take.
# The fields of hosted blocks that hold free text. Any other may be an id, or be verified by the server.
_FREE_TEXT = {"stdout", "stderr", "text", "logs", "output", "code", "content", "input", "arguments", "result"}
_EXIT_KEY = re.compile(r'"(?:exit|return)_?(?:code|status)": ?-?\d+', re.IGNORECASE)
_dump = partial(json.dumps, ensure_ascii=False, separators=(",", ":"), default=str)


def stubs_for(messages: Iterable[Message], length: int, *, speech: bool) -> list[Stub]:
    """Stubs that cut each part to about `length` characters. What was said is cut only with `speech`."""
    messages = [*messages]
    closed = {links.pair_of(part) for each in messages for part in each.parts if links.rule_of(part).closes}
    return [
        Stub(position_of(message), index, short)
        for message in messages
        for index, part in enumerate(message.parts)
        if (speech or not (isinstance(part, Text) or links.rule_of(part).summary))
        and (short := _shorten(part, length, position_of(message), closed)) != part
    ]


def sparing(stubs: list[Stub], messages: list[Message], pending: set[tuple[str, str]]) -> list[Stub]:
    """The stubs, less those that would take away a block that the server has yet to act on."""
    if not pending:
        return stubs
    found = {(stub.position, stub.index): stub for stub in stubs}
    placed = [((position_of(each), at), part) for each in messages for at, part in enumerate(each.parts)]
    led = None  # The item after the latest reasoning. If it became a note, that reasoning would go.
    calls, is_inside = links.server_calls(pending), False
    for index, (place, part) in enumerate(placed):
        is_inside = is_inside or not calls.isdisjoint(links.keys_of(part))
        if is_inside and links.is_hosted(part) and place in found and isinstance(found[place].part, Text):
            found[place] = Stub(*place, Text(""))  # No note may stand between an open call and its result.
        if index and links.leads_items(placed[index - 1][1]):
            led = place, part
        if links.pair_of(part) not in pending:
            continue
        found.pop(place, None)
        if led and led[0] in found and type(found[led[0]].part) is not type(led[1]):
            short = _shorten(led[1], _POINTER_LENGTH, led[0][0], set())
            found[led[0]] = Stub(*led[0], short)
            if short == led[1] or isinstance(short, Text):
                del found[led[0]]
    return [*found.values()]


def _shorten(part: Part, length: int, position: int, closed: set[tuple[str, str]]) -> Part:
    if isinstance(part, Text):
        return replace(part, text=_cut(part.text, length, position))
    if isinstance(part, ToolCall):
        return _shorten_call(part, length, position)
    if isinstance(part, UnknownPart) and links.rule_of(part) != links.Rule():
        return _shorten_hosted(part, length, position, has_ended=links.pair_of(part) in closed)
    if _size(part) <= length + _POINTER_LENGTH:
        return part
    if isinstance(part, ToolResult):
        return _shorten_result(part, length, position)
    if isinstance(part, Media | UnknownPart):
        return Text(f"[{_name(part)} left out: see position {position}]")
    return part


def _size(part: Part) -> int:
    return part_tokens(part, lambda text: len(text) // 4) * 4


def _name(part: Part) -> str:
    return type(part).__name__ if isinstance(part, Media) else "Content"


def _pointer(position: int, count: int) -> str:
    return f"[... {count:,} characters left out: see position {position}]"


def _cut(text: str, length: int, position: int) -> str:
    if len(text) <= length + _POINTER_LENGTH:
        return text
    return excerpt(text, length, partial(_pointer, position))


def _shorten_result(result: ToolResult, length: int, position: int) -> ToolResult:
    if commands := links.shell_commands(result):
        return replace(result, content=_dump(_cut_strings(commands, length // len(commands), position)))
    others = [_name(inner) for inner in result.parts if not isinstance(inner, Text)]
    lines = [_cut_output(result.text, length, position)] if result.text else []
    lines += [f"[{name} left out: see position {position}]" for name in dict.fromkeys(others)]
    return replace(result, content="\n".join(lines))


def _cut_output(text: str, length: int, position: int) -> str:
    """Like `_cut`, but JSON stays JSON, and keeps an exit status."""
    if len(text) > length + _POINTER_LENGTH and text.lstrip()[:1] in ("{", "["):
        with suppress(ValueError, RecursionError):
            value = json.loads(text)
            if len(whole := _dump(value)) <= length + _POINTER_LENGTH:
                return whole
            kept = _pruned(value, length, 0)
            pointer = _pointer(position, len(whole) - len(_dump(kept)))
            short = _dump(kept | {"...": pointer} if isinstance(kept, dict) else [*kept, pointer])
            if len(short) <= length + 3 * _POINTER_LENGTH:
                return short
    return _cut(text, length, position)


def _pruned(value: Any, room: int, depth: int) -> Any:
    """What fits of a JSON value: a list's first items, and an object's small fields before its large ones."""
    if isinstance(value, str):
        return excerpt(value, max(room, 0), lambda _: "[...]")
    if depth > _MAX_DEPTH and isinstance(value, dict | list):
        return "[...]"
    if isinstance(value, list):
        items: list[Any] = []
        for item in value:
            if (size := len(_dump(item)) + 1) > room:
                # Half a record misleads, unless it is all that there is room for.
                is_worth_it = room >= _LEAST_VALUE and (not items or room > size // 4 > _POINTER_LENGTH)
                items += [_pruned(item, room, depth + 1)] if is_worth_it else []
                return items + ["[...]"] * (depth > 0)
            items.append(item)
            room -= size
        return items
    if not isinstance(value, dict):
        return value
    texts = {key: _dump({key: inner}) for key, inner in value.items()}
    exits = {key for key, text in texts.items() if len(text) < 2 * _POINTER_LENGTH and _EXIT_KEY.search(text)}
    large = [key for key, text in texts.items() if len(text) > _POINTER_LENGTH and key not in exits]
    kept = {}
    for key in [*exits, *(key for key, text in texts.items() if len(text) <= _POINTER_LENGTH)]:
        if key not in kept and (key in exits or len(texts[key]) <= room):
            kept[key], room = value[key], room - len(texts[key]) + 1
    for index, key in enumerate(sorted(large, key=lambda key: len(texts[key]))):
        share = min(room, max(room // (len(large) - index), 2 * _POINTER_LENGTH)) - len(key) - 4
        if share >= _LEAST_VALUE:
            kept[key] = value[key] if len(texts[key]) <= share else _pruned(value[key], share, depth + 1)
            room -= len(_dump({key: kept[key]})) - 1
    return {key: kept[key] for key in value if key in kept} | (
        {"...": "[...]"} if depth and len(kept) < len(value) else {}
    )


def _cut_strings(value: Any, length: int, position: int, depth: int = 0, *, lists: bool = False) -> Any:
    """The same structure with each string cut, and with `lists`, each list of strings too."""
    cut = partial(_cut_strings, length=length, position=position, depth=depth + 1, lists=lists)
    if isinstance(value, dict) and depth < _MAX_DEPTH:
        return {key: cut(inner) for key, inner in value.items()}
    if isinstance(value, list) and depth < _MAX_DEPTH:
        if lists and all(isinstance(inner, str) for inner in value):
            lines = "\0".join(value)
            return value if (short := _cut(lines, length, position)) == lines else short.split("\0")
        return [cut(inner) for inner in value]
    return _cut(value, length, position) if isinstance(value, str) else value


def _shorten_call(call: ToolCall, length: int, position: int) -> ToolCall:
    if call.invalid_arguments is not None:
        return replace(call, invalid_arguments=_cut(call.invalid_arguments, length, position))
    is_built_in = bool(links.built_in_kind(call))
    short = replace(call, arguments=_cut_strings(call.arguments, length, position, lists=is_built_in))
    if is_built_in or len(arguments_text(short)) <= 3 * (length + _POINTER_LENGTH):
        return short
    return replace(call, arguments={"shortened": _cut(arguments_text(call), length, position)})


def _shorten_hosted(part: UnknownPart, length: int, position: int, *, has_ended: bool) -> Part:
    """The block with its free text cut, or else a note. The view then leaves out the block's other half."""
    rule, data = links.rule_of(part), part.data
    limit = 2 * (length + _POINTER_LENGTH) + _STRUCTURE_LENGTH

    def cut(value: Any, key: str, depth: int) -> Any:
        if key == "input":
            return _cut_strings(value, length, position)
        if isinstance(value, dict) and depth < _MAX_DEPTH:
            return {name: cut(inner, name, depth + 1) for name, inner in value.items()}
        if isinstance(value, list) and depth < _MAX_DEPTH:
            return [cut(inner, key, depth + 1) for inner in value]
        return _cut_output(value, length, position) if isinstance(value, str) and key in _FREE_TEXT else value

    # At no length at all, an item also goes to spare the room of the reasoning that it needs.
    if length or not rule.needs_reasoning:
        if _size(part) <= length + _POINTER_LENGTH:
            return part
        # The server is yet to run a call that has not ended, and would run what is left of it.
        is_exact = rule.exact or (rule.opens and not has_ended) or _holds_base64(data)
        short = part if is_exact else replace(part, data=cut(data, "", 0))
        if _size(short) <= limit:
            return short
    if rule.summary and isinstance(data.get("content"), str):
        return Text(_cut(data["content"], length, position))
    failure = " (failed)" if data.get("is_error") or data.get("status") == "failed" else ""
    status = f" ({found[0]})" if (found := _EXIT_KEY.search(_dump(data))) else failure
    return Text(f"[{data.get('type') or 'item_reference'}{status} left out: see position {position}]")


def _holds_base64(data: dict[str, Any]) -> bool:
    content = data.get("content")
    is_binary_file = isinstance(content, dict) and content.get("file_type") in ("image", "pdf")
    return is_binary_file or data.get("type") == "image_generation_call"
