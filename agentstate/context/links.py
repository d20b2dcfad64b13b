"""Which of the providers' own blocks depend on each other, and leaving out those that have lost the other.

Hosted calls, approvals and the like are `UnknownPart`s, and a format keeps a typed part's `caller` or `citations`
in its `extra`. A format joins by adding its rows to `_RULES`. No decision here looks past the next user's turn.
"""

import base64
import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeAlias, TypeVar

from msgspec.structs import replace

from agentstate.records.entries import Message
from agentstate.records.parts import File, Part, Text, Thinking, ToolResult, UnknownPart

R = TypeVar("R", bound=Part | Message)
_Key: TypeAlias = tuple[str, str]
Report: TypeAlias = Callable[[Message, str], None]
_ANTHROPIC, _RESPONSES = "anthropic", "openai_responses"


class Rule(NamedTuple):
    """What one type of block depends on.

    Attributes:
        opens: The kind of pair that it starts. The other half must come before the user speaks again.
        closes: The kind of pair that it ends.
        key: The field with the id that the two halves share.
        may_wait: A request may end before the other half, which the server then supplies.
        needs_reasoning: It cannot be sent without its id, nor that id without the reasoning before it.
        exact: The server acts on it or verifies it, so it is never shortened.
        summary: It stands for all that came before it.
        last: It is valid only at the end of a request.
    """

    opens: str = ""
    closes: str = ""
    key: str = "call_id"
    may_wait: bool = False
    needs_reasoning: bool = False
    exact: bool = False
    summary: bool = False
    last: bool = False


_NO_RULE = Rule()
_HOSTED = Rule(needs_reasoning=True)
# A type that starts with "*" stands for all that end like it.
_RULES: dict[str | None, dict[str, Rule]] = {
    _ANTHROPIC: {
        "*_tool_use": Rule(opens="server", key="id", may_wait=True),
        "*_tool_result": Rule(closes="server", key="tool_use_id"),
        "compaction": Rule(summary=True, exact=True),
    },
    _RESPONSES: {
        "mcp_approval_request": Rule(opens="approval", key="id", needs_reasoning=True, exact=True),
        "mcp_approval_response": Rule(closes="approval", key="approval_request_id", exact=True),
        "program": Rule(opens="program", may_wait=True, needs_reasoning=True, exact=True),
        "program_output": Rule(closes="program"),
        "tool_search_call": Rule(opens="tool_search", needs_reasoning=True),
        "tool_search_output": Rule(closes="tool_search", exact=True),
        **{
            kind + end: rule
            for kind in ("clock_call", "video_metadata_call", "video_read_call")
            for end, rule in (("", Rule(opens=kind, needs_reasoning=True)), ("_output", Rule(closes=kind)))
        },
        "*_call": _HOSTED,
        "item_reference": _HOSTED,
        "compaction": Rule(summary=True, exact=True),
        "compaction_trigger": Rule(last=True),
    },
}
# The optional fields by which a block names another: the field, the key of the id in it, and the kind of pair.
_REFERENCES = [
    ("caller", "tool_id", "server"),
    ("caller", "caller_id", "program"),
    ("approval_request_id", None, "approval"),
]
# For each type of citation: what it cites, the field with the index of that, and the field with its name.
_CITATIONS = {
    "char_location": ("document", "document_index", "document_title"),
    "page_location": ("document", "document_index", "document_title"),
    "content_block_location": ("document", "document_index", "document_title"),
    "search_result_location": ("search_result", "search_result_index", "source"),
    "web_search_result_location": ("web_search_result", None, "url"),
}
_NAME_KEYS = {"document": "title", "search_result": "source", "web_search_result": "url"}
# An item reference shows only by the start of its id what it stands for.
_REASONING_ID = "rs_"
_CLIENT_CALL_IDS = ("fc_", "ctc_", "cu_", "sh_", "lsh_", "apc_")


def rule_of(part: Part) -> Rule:
    """The rule for a part. Most have an empty one."""
    if not isinstance(part, UnknownPart) or not isinstance(part.data, dict):
        return _NO_RULE
    rules, kind = _RULES.get(part.format, {}), str(part.data.get("type") or "item_reference")
    endings = (rule for name, rule in rules.items() if name[0] == "*" and kind.endswith(name[1:]))
    return rules.get(kind) or next(endings, _NO_RULE)


def pair_of(part: Part) -> _Key:
    """What the two halves of a pair have in common."""
    rule = rule_of(part)
    return rule.opens or rule.closes, str(fields_of(part).get(rule.key) or "")


def fields_of(record: Part | Message) -> dict[str, Any]:
    """The provider's fields that the record has no attribute for."""
    if isinstance(record, UnknownPart):
        return record.data if isinstance(record.data, dict) else {}
    for name, kept in (record.extra or {}).items():
        if name in _RULES and isinstance(kept, dict) and isinstance(kept.get("add"), dict):
            return kept["add"]  # type: ignore[no-any-return]
    return {}


def with_field(record: R, key: str, value: object) -> R:
    """A copy in which one of `fields_of` has another value, or is absent for None."""
    old = fields_of(record)
    fields = {name: each for name, each in (old | {key: value}).items() if name != key or value is not None}
    changed: Any = record
    if isinstance(record, UnknownPart):
        changed = replace(record, data=fields)
    elif key in old:
        extra = {
            name: kept | {"add": fields} if isinstance(kept, dict) and kept.get("add") is old else kept
            for name, kept in (record.extra or {}).items()
        }
        changed = replace(record, extra=extra)
    return changed  # type: ignore[no-any-return]


def has_links(part: Part) -> bool:
    """Whether a `Mender` has to look at a part."""
    if isinstance(part, UnknownPart):
        return True
    return bool(part.extra and ((fields := fields_of(part)).get("citations") or fields.get("caller")))


def is_running(result: ToolResult) -> bool:
    """Whether a result leaves its call open for more results."""
    return _ANTHROPIC in (result.extra or ()) and _status(result) == "running"


def is_update(result: ToolResult) -> bool:
    """Whether a result may be a later one of a running call."""
    return _ANTHROPIC in (result.extra or ()) and bool(_status(result))


def _status(result: ToolResult) -> object:
    kept = (result.extra or {}).get(_ANTHROPIC)
    return fields_of(result).get("status") or (isinstance(kept, dict) and kept.get("status"))


def built_in_kind(part: Part) -> str | None:
    """The type of a call or result whose structure the provider defines."""
    kept = (part.extra or {}).get(_RESPONSES)
    return kept.get("kind") if isinstance(kept, dict) else None


def shell_commands(result: ToolResult) -> list[dict[str, Any]]:
    """The `stdout`, `stderr` and `outcome` of each command, if this is the output of the built-in shell."""
    try:
        commands = json.loads(result.text) if built_in_kind(result) == "shell_call_output" else None
    except (ValueError, RecursionError):
        return []
    return commands if isinstance(commands, list) and all(isinstance(each, dict) for each in commands) else []


def may_open_request(part: Part) -> bool:
    """Whether this is a signed compaction block, which comes first in a request, before any user's turn."""
    return rule_of(part).summary and bool(fields_of(part).get("signature"))


def from_signed_summary(messages: list[Message], report: Report) -> list[Message]:
    """The history as Anthropic wants it after a signed compaction block: with that in place of all before."""
    for at in range(len(messages) - 1, -1, -1):
        message = messages[at]
        for index, part in enumerate(message.parts if message.role == "assistant" else ()):
            if isinstance(part, UnknownPart) and may_open_request(part):
                system = [each for each in messages[:at] if each.role == "system"]
                if index or len(system) < at:
                    report(message, "left out what the server's signed compaction block stands for")
                return [*system, replace(message, content=message.parts[index:]), *messages[at + 1 :]]
    return messages


def leads_items(part: Part) -> bool:
    """Whether this is reasoning that the items after it depend on, and that depends on the next one."""
    if isinstance(part, Thinking):
        return _RESPONSES in (part.extra or ())
    return _referred_id(part).startswith(_REASONING_ID)


def refers_to_call(part: Part) -> bool:
    """Whether a part stands for a call that the server holds, whose result therefore cannot be matched."""
    return _referred_id(part).startswith(_CLIENT_CALL_IDS)


def _referred_id(part: Part) -> str:
    if not (isinstance(part, UnknownPart) and part.format == _RESPONSES):
        return ""
    fields = fields_of(part)
    return str(fields.get("id")) if fields.get("type") in (None, "item_reference") else ""


def _references(part: Part) -> Iterator[tuple[str, _Key]]:
    fields = fields_of(part)
    for name, inner, kind in _REFERENCES:
        value = fields.get(name)
        if inner:
            value = value.get(inner) if isinstance(value, dict) else None
        if value and name != rule_of(part).key:
            yield name, (kind, str(value))


def keys_of(part: Part) -> set[_Key]:
    """The pairs that a part is half of, or names."""
    if not has_links(part):
        return set()
    return {key for key in (pair_of(part), *(key for _, key in _references(part))) if key[0]}


def pending(messages: Iterable[Message]) -> set[_Key]:
    """The pairs that the server has yet to act on: open calls, and approvals since the model's last turn."""
    keys: set[_Key] = set()
    was_model = False
    for message in messages:
        if message.role == "assistant" and not was_model:
            keys = {key for key in keys if key[0] != "approval"}
        was_model = message.role == "assistant"
        for part in message.parts:
            if (rule := rule_of(part)).opens:
                keys.add(pair_of(part))
            elif rule.closes and rule.closes != "approval":
                keys.discard(pair_of(part))
    return keys


def server_calls(keys: set[_Key]) -> set[_Key]:
    """Those of some pairs that are calls which Anthropic's server runs."""
    return {key for key in keys if key[0] == "server"}


def is_hosted(part: Part) -> bool:
    """Whether a part is a call that the provider runs, its result, or a request or answer about running it."""
    rule = rule_of(part)
    return bool(rule.opens or rule.closes or rule.needs_reasoning) and not _referred_id(part)


def approves(part: Part) -> bool:
    """Whether a part lets the server run a call."""
    return rule_of(part).closes == "approval" and bool(fields_of(part).get("approve"))


def groups(units: Iterable[Iterable[Message]]) -> list[range]:
    """For each of some consecutive pieces of a history, the indexes of those that it stands or falls with."""
    opened: dict[_Key, int] = {}
    starts: list[int] = []
    count = 0
    for index, messages in enumerate(units):
        first, count = index, index + 1
        for part in (part for message in messages for part in message.parts):
            if rule_of(part).opens:
                opened[pair_of(part)] = index
            # A call can do without the approval that it had, so a chain of approvals is not one group.
            keys = (key for key in keys_of(part) if key[0] != "approval" or key == pair_of(part))
            first = min([first, *(opened.get(key, index) for key in keys)])
        while starts and starts[-1] > first:
            starts.pop()
        if first == index:
            starts.append(index)
    spans = map(range, starts, [*starts[1:], count])
    return [span for span in spans for _ in span]


class Mender:
    """Takes the lone halves of pairs out of an otherwise valid history, and references to what it lacks.

    Attributes:
        is_waiting: Whether the history ended with a pair open, so that what follows may change it.
    """

    def __init__(self, report: Report, earlier: "Mender | None") -> None:
        self._report = report
        self._opened: set[_Key] = set(earlier._opened) if earlier else set()
        self._sources: dict[str, list[tuple[object, Part | None]]] = defaultdict(list)
        self._sources.update(
            (kind, [*found]) for kind, found in (earlier._sources.items() if earlier else ())
        )
        self.is_waiting = False

    def mended(self, messages: list[Message]) -> list[Message]:
        """The messages that follow those of the `earlier` mender."""
        result: list[Message] = []
        start = 0
        for end, message in enumerate(messages, 1):
            is_over = message.role != "assistant" and not all(
                isinstance(part, ToolResult) or rule_of(part).closes for part in message.parts
            )
            if is_over or end == len(messages):
                result += self._turn(messages[start:end], is_over=is_over)
                start = end
        return result

    def _turn(self, messages: list[Message], *, is_over: bool) -> Iterator[Message]:
        """Mend all up to the next thing that the user says, or up to the end."""
        placed = [(message, part) for message in messages for part in message.parts]
        lone = self._lone(placed, is_over=is_over)
        index = -1
        for message in messages:
            parts: list[Part] = []
            for part in message.parts:
                index += 1
                is_last = index + 1 == len(placed) or placed[index + 1][0].role != "assistant"
                if leads_items(part) and (is_last or index + 1 in lone):
                    # Unsigned, it is left out by the next pass, with the items that need it.
                    parts.append(Thinking("", extra={_RESPONSES: {}}))
                elif index in lone:
                    kind = fields_of(part).get("type") or "item_reference"
                    self._report(message, f"left out a {kind} block that lacks its other half")
                else:
                    parts.append(self._kept(part, message))
            if parts:
                yield message if parts == message.parts else replace(message, content=parts)

    def _lone(self, placed: list[tuple[Message, Part]], *, is_over: bool) -> set[int]:
        lone: set[int] = set()
        waiting: dict[_Key, list[int]] = defaultdict(list)
        for index, (message, part) in enumerate(placed):
            if not isinstance(part, UnknownPart):
                continue
            rule, key = rule_of(part), pair_of(part)
            by_model = message.role == "assistant"
            if rule.opens and by_model and not (key[1] and (key in waiting or key in self._opened)):
                waiting[key].append(index)
            elif rule.closes and waiting.get(key) and (by_model or part.format != _ANTHROPIC):
                waiting[key].pop(0)
            elif rule.opens or rule.closes or refers_to_call(part):
                lone.add(index)
        unclosed = [index for indexes in waiting.values() for index in indexes]
        self.is_waiting = bool(unclosed) and not is_over
        return lone | {index for index in unclosed if is_over or not rule_of(placed[index][1]).may_wait}

    def _kept(self, part: Part, message: Message) -> Part:
        self._note_sources(part)
        if not has_links(part):
            return part
        if rule_of(part).opens:
            self._opened.add(pair_of(part))
        for name, key in [*_references(part)]:
            if key not in self._opened:
                self._report(message, f"left out the {name} {key[1]!r}, which is not in the view")
                part = with_field(part, name, None)
        citations = fields_of(part).get("citations")
        if isinstance(part, Text) and isinstance(citations, list):
            found = [cited for citation in citations if (cited := self._cited(citation))]
            if found != citations:
                self._report(
                    message, "left out or renumbered citations, as their sources are gone or have moved"
                )
                part = with_field(part, "citations", found or None)
        return part

    def _note_sources(self, part: Part) -> None:
        if isinstance(part, File):
            self._sources["document"].append((part.filename, part))
        elif isinstance(part, ToolResult) and isinstance(part.content, list):
            for inner in part.content:
                self._note_sources(inner)
        elif isinstance(part, UnknownPart) and part.format == _ANTHROPIC:
            blocks = [part.data]
            for block in blocks:
                if isinstance(block, list):
                    blocks += block
                elif isinstance(block, dict) and (key := _NAME_KEYS.get(str(block.get("type")))):
                    self._sources[block["type"]].append((block.get(key), None))
                elif isinstance(block, dict):
                    blocks.append(block.get("content"))

    def _cited(self, citation: Any) -> Any:
        """The citation with the index that its source has now, or None if that cannot be told."""
        if not isinstance(citation, dict) or str(citation.get("type")) not in _CITATIONS:
            return citation
        kind, index_key, name_key = _CITATIONS[citation["type"]]
        name = citation.get(name_key)
        matches = [
            index
            for index, (known, source) in enumerate(self._sources[kind])
            if known == name and (name or _may_hold(source, citation))
        ]
        if matches and (index_key is None or citation.get(index_key) in matches):
            return citation
        return citation | {index_key: matches[0]} if name and len(matches) == 1 else None


def _may_hold(document: Part | None, citation: dict[str, Any]) -> bool:
    """Whether a document without a title can be the one that is cited."""
    if not isinstance(document, File):
        return True
    if not ((document.media_type or "").startswith("text/") and document.data):
        return bool(citation["type"] == "page_location" or document.data is None)
    try:
        text = base64.b64decode(document.data).decode(errors="replace")
    except ValueError:
        return False
    return citation["type"] == "char_location" and str(citation.get("cited_text", "")).strip() in text
