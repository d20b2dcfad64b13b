"""Swink's session files, interrupts and checkpoints."""

import json
import mimetypes
import re
from copy import deepcopy
from datetime import UTC, datetime
from typing import NamedTuple

import msgspec

from agentstate.errors import FormatError
from agentstate.formats._content import Residue, dump, encoding, media_type, parse
from agentstate.formats._fields import (
    Json,
    UnsupportedVersion,
    counts,
    each_of,
    field,
    optional,
    own_object,
    read_time,
    refusal,
    role_name,
    unsigned,
    usage_in,
    write_time,
)
from agentstate.records.checkpoints import SessionSnapshot
from agentstate.records.entries import (
    Compaction,
    Custom,
    Label,
    Message,
    ModelChange,
    SessionEntry,
    State,
    ThinkingLevelChange,
    Usage,
    UsageTotals,
)
from agentstate.records.meta import SessionMeta
from agentstate.records.parts import Image, Part, Text, Thinking, ToolCall, ToolResult, UnknownPart
from agentstate.records.pause import InterruptState, ModelSnapshot, PendingToolCall

__all__ = [
    "SessionFile",
    "decode_checkpoint",
    "decode_interrupt",
    "decode_loop_checkpoint",
    "decode_session",
    "encode_entry",
    "encode_header",
]

_NOT_IN_ID = re.compile(r"[/\\:\x00-\x1f\x7f]|\.\.")
_UNDECODED = re.compile("[\udc80-\udcff]")
_CUSTOM_MESSAGE = "swink.message:"
"""Before the name of a custom message, which Swink keeps apart from a custom entry."""
_SYSTEM = "agentstate.system"
_STATE = "agentstate.state:"
_INDEX = "swink_message_index"
_RESIDUE = Residue("swink")
_COUNTS = ("input", "output", "cache_read", "cache_write")
_STOP_REASONS = ("stop", "length", "tool_use", "aborted", "error", "transfer")
_SYNONYMS = {
    "max_tokens": "length",
    "max_output_tokens": "length",
    "interrupted": "aborted",
    "content_filter": "error",
}


class SessionFile(NamedTuple):
    """The content of a session file.

    Attributes:
        meta: The metadata of its header, or of its last committed batch.
        entries: What Swink would load.
        skipped: A note, with its line, on each record that Swink would skip or discard.
    """

    meta: SessionMeta
    entries: list[SessionEntry]
    skipped: list[str]


def decode_session(text: str) -> SessionFile:
    """Decode the `text` of a session file as Swink would load it.

    Raises `FormatError` if the header is missing or cannot be read, or if the version is not 1. The last is a
    `VersionError` too.
    """
    if not isinstance(text, str):
        raise refusal("text", "a string", text)
    stripped = (line.strip(" \t\r\ufeff\x1a") for line in text.split("\n"))
    lines = [(at, line) for at, line in enumerate(stripped, 1) if line]
    if not lines:
        raise FormatError("the Swink session is empty: it has no header")
    if lines[0][1].startswith("["):
        raise FormatError("this is a JSON list, and a Swink session has one record a line: try `jq -c .[]`")
    try:
        meta = _read_meta(_parse(lines[0][1]), "header")
    except FormatError as error:
        raise FormatError(f"line {lines[0][0]}: {error}") from error
    kept: list[tuple[int, SessionEntry]] = []
    batch, notes, latest = kept, dict[int, str](), meta.created_at

    def discard() -> None:
        if batch is not kept:
            notes.update({at: "its batch was never committed" for at, _ in batch})

    for at, line in lines[1:]:
        try:
            raw = _parse(line)
            if raw.get("_append") is True:
                discard()
                batch = []
            elif raw.get("_meta") is True:
                meta = _read_meta(field(raw, "data", "record", dict), "data")
                if batch is not kept:
                    kept += batch
                batch = kept
            else:
                batch.append((at, _read_record(raw, latest)))
                latest = batch[-1][1].timestamp
        except FormatError as error:
            notes[at] = str(error)
    discard()
    if meta.version != 1:
        raise UnsupportedVersion(f"unsupported version {meta.version} of a Swink session: only 1 is known")
    states = [at for at, entry in kept if isinstance(entry, State) and entry.key == "default"]
    notes.update(dict.fromkeys(states[1:], "only the first state of a file counts"))
    entries = [entry for at, entry in kept if at not in notes]
    _aim_labels(entries)
    return SessionFile(meta, entries, [f"line {at}: skipped: {notes[at]}" for at in sorted(notes)])


@encoding("meta")
def encode_header(meta: SessionMeta) -> Json:
    """Encode `meta` as a session file's first JSON object. Characters that Swink refuses in an id become `_`.

    Raises `InvalidValue` if it is not a `SessionMeta`, or has a field that cannot be encoded.
    """
    if not isinstance(meta, SessionMeta):
        raise refusal("meta", "a SessionMeta", meta)
    return {
        "id": _NOT_IN_ID.sub("_", meta.id),
        "title": meta.title,
        "created_at": write_time(meta.created_at),
        "updated_at": write_time(meta.updated_at),
        "version": 1,
        "sequence": meta.sequence,
    }


@encoding("entry")
def encode_entry(entry: SessionEntry, *, message_index: int | None = None) -> list[Json]:
    """Encode an `entry` that was not rewound as the JSON objects of its lines.

    A run's journal and the like have none, and a system message becomes a custom entry. Swink reads only the
    first state in a file, so pass only the latest `State` of the default key.

    For a label, `message_index` is how many message records precede its target: by default, its position.
    Raises `InvalidValue` if an argument is of another type, or the entry has a field that cannot be encoded.
    """
    if not isinstance(entry, SessionEntry):
        raise refusal("entry", "a SessionEntry", entry)
    if message_index is not None:
        unsigned(message_index, "message_index")

    def tagged(kind: str, data: Json) -> list[Json]:
        stamp = _write_seconds(entry.timestamp)
        return [{"entry_type": kind, "data": deepcopy(data) | {"timestamp": stamp}}]

    match entry:
        case Message(role="system"):
            return tagged("custom", {"type_name": _SYSTEM, "data": entry.text})
        case Message() if _RESIDUE.of(entry).get("tagged"):
            return [{"entry_type": "message", "data": each} for each in _write_message(entry)]
        case Message():
            return _write_message(entry)
        case ModelChange():
            own = {"to": {"provider_config": entry.settings}} if entry.settings else {}
            rest = (entry.settings or {}).get(_RESIDUE.format, own)
            old = _write_model(entry.previous_provider, entry.previous_model, rest.get("from", {}))
            new = _write_model(entry.provider, entry.model, rest.get("to", {}))
            return tagged("model_change", {"from": old, "to": new})
        case ThinkingLevelChange():
            return tagged("thinking_level_change", {"from": entry.previous_level or "", "to": entry.level})
        case Compaction():
            tokens = {"tokens_before": entry.tokens_before, "tokens_after": entry.tokens_after}
            return tagged("compaction", {"dropped_count": entry.removed_count, **tokens})
        case Label():
            known = (_label_index(entry), message_index, entry.target, 0)
            index = next(each for each in known if each is not None)
            return tagged("label", {"text": entry.text, "message_index": index})
        case State(key="default"):
            return [{"_state": True, "data": deepcopy(entry.data)}]
        case State():
            return tagged("custom", {"type_name": _STATE + entry.key, "data": entry.data})
        case Custom() if entry.name.startswith(_CUSTOM_MESSAGE):
            name = entry.name.removeprefix(_CUSTOM_MESSAGE)
            return [{"_custom": True, "data": deepcopy(entry.data), "type": name}]
        case Custom():
            return tagged("custom", {"type_name": entry.name, "data": entry.data})
    return []


def decode_interrupt(data: object) -> InterruptState:
    """Decode `data`, an interrupt as parsed JSON.

    Swink does not record whether a call had started, so each is `unknown`. Raises `FormatError`, with the
    path of the value at fault, if the data is not in this format.
    """
    raw, path = own_object(data, "interrupt"), "interrupt"
    calls = each_of(raw, "pending_tool_calls", path, required=True)
    context = each_of(raw, "context_snapshot", path, required=True)
    return InterruptState(
        interrupted_at=_read_seconds(raw, path, "interrupted_at"),
        pending_tool_calls=[
            PendingToolCall(
                field(call, "tool_call_id", at, str),
                field(call, "tool_name", at, str),
                optional(call, "arguments", at, dict) or {},
                "unknown",
            )
            for call, at in calls
        ],
        context_snapshot=[_read_message(*each) for each in context],
        system_prompt=field(raw, "system_prompt", path, str),
        model=ModelSnapshot(*_read_model(raw, "model", path)),
    )


def decode_checkpoint(data: object) -> SessionSnapshot:
    """Decode `data`, a checkpoint as parsed JSON, into a snapshot. Errors are as in `decode_interrupt`."""
    raw, path = own_object(data, "checkpoint"), "checkpoint"
    snapshot = _snapshot(raw, path)
    usage, cost = _read_bill(raw, path)
    snapshot.id, snapshot.turn_count = field(raw, "id", path, str), _number(raw, "turn_count", path)
    snapshot.usage = UsageTotals(**msgspec.structs.asdict(usage or Usage()), cost=cost)
    return snapshot


def decode_loop_checkpoint(data: object) -> tuple[SessionSnapshot, list[SessionEntry]]:
    """As `decode_checkpoint`, for a loop's `data`. Also gives what was queued: steering, then follow-ups."""
    raw, path = own_object(data, "checkpoint"), "checkpoint"
    snapshot = _snapshot(raw, path)
    queues = (_ordered(raw, queue, path, snapshot.created_at) for queue in ("pending_steering_", "pending_"))
    return snapshot, [entry for queue in queues for entry in queue]


def _snapshot(raw: Json, path: str) -> SessionSnapshot:
    field(raw, "messages", path, list)
    created = _read_seconds(raw, path, "created_at")
    state = [] if raw.get("state") is None else [State(raw["state"], timestamp=created)]
    return SessionSnapshot(
        created_at=created,
        system_prompt=field(raw, "system_prompt", path, str),
        provider=field(raw, "provider", path, str),
        model=field(raw, "model_id", path, str),
        metadata=optional(raw, "metadata", path, dict),
        entries=[*_ordered(raw, "", path, created), *state],
    )


def _ordered(raw: Json, prefix: str, path: str, undated: datetime) -> list[SessionEntry]:
    """Messages and custom messages in their stated order. Any that it leaves out come last, and are not lost."""
    left: dict[tuple[str, int], SessionEntry] = {}
    for index, (item, at) in enumerate(each_of(raw, f"{prefix}messages", path)):
        left["Llm", index] = _read_message(item, at)
    for index, (item, at) in enumerate(each_of(raw, f"{prefix}custom_messages", path)):
        left["Custom", index] = _read_custom_message(item, at, undated)
    ordered = []
    for item, at in each_of(raw, f"{prefix}message_order", path):
        key = field(item, "kind", at, str), _number(item, "index", at)
        if key[0] not in ("Llm", "Custom"):
            raise FormatError(f"{at}.kind must be 'Llm' or 'Custom'")
        if key in left:
            ordered.append(left.pop(key))
    return [*ordered, *left.values()]


# The lines and records of a session file.


def _parse(line: str) -> Json:
    if _UNDECODED.search(line):
        raise FormatError("the line is not valid UTF-8")
    try:
        value = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise FormatError("the line is cut short, or is not valid JSON") from error
    return own_object(value, "record")


def _read_meta(raw: Json, path: str) -> SessionMeta:
    if "message_count" in raw and "title" not in raw:
        raise FormatError("this is Swink's earliest header, with no title, which Swink no longer reads")
    counts = {key: _number(raw, key, path) for key in ("version", "sequence") if key in raw}
    return SessionMeta(
        field(raw, "id", path, str),
        field(raw, "title", path, str),
        read_time(raw, "created_at", path),
        read_time(raw, "updated_at", path),
        counts.get("version", 1),
        counts.get("sequence", 0),
    )


def _aim_labels(entries: list[SessionEntry]) -> None:
    """Swink's labels count messages, and ours name positions."""
    said = [at for at, entry in enumerate(entries) if isinstance(entry, Message) and entry.role != "system"]
    for at, entry in enumerate(entries):
        index = _label_index(entry) if isinstance(entry, Label) else None
        if isinstance(entry, Label) and index is not None and index < len(said) and said[index] < at:
            entry.target = said[index]


def _read_record(raw: Json, undated: datetime) -> SessionEntry:
    """The entry in a record. States and custom messages have no time, so they get `undated`."""
    if raw.get("_state") is True:
        return State(raw.get("data"), timestamp=undated)
    if raw.get("_custom") is True:
        return _read_custom_message(raw, "record", undated)
    if "entry_type" not in raw:
        return _read_message(raw, "record")
    kind, data = field(raw, "entry_type", "record", str), field(raw, "data", "record", dict)
    if kind == "message":
        return _RESIDUE.note(_read_message(data, "data"), tagged=True)
    entry = _read_tagged(kind, data, "data")
    entry.timestamp = _read_seconds(data, "data")
    return entry


def _read_custom_message(raw: Json, path: str, timestamp: datetime) -> Custom:
    """An object with a `type` and its `data`."""
    return Custom(_CUSTOM_MESSAGE + field(raw, "type", path, str), raw.get("data"), timestamp=timestamp)


def _read_model(raw: Json, key: str, path: str) -> tuple[str, str, Json]:
    """The provider, the model and the other settings of a ModelSpec."""
    spec, at = field(raw, key, path, dict), f"{path}.{key}"
    rest = {name: value for name, value in spec.items() if name not in ("provider", "model_id")}
    return field(spec, "provider", at, str), field(spec, "model_id", at, str), rest


def _label_index(label: Label) -> int | None:
    """The index of the labelled message, if the label came from Swink."""
    return (label._newer or {}).get(_INDEX)


def _read_tagged(kind: str, data: Json, path: str) -> SessionEntry:
    match kind:
        case "model_change":
            old_provider, old_model, old = _read_model(data, "from", path)
            provider, model, new = _read_model(data, "to", path)
            settings = {_RESIDUE.format: {"from": old, "to": new}}
            return ModelChange(model, provider or None, old_model or None, old_provider or None, settings)
        case "thinking_level_change":
            return ThinkingLevelChange(field(data, "to", path, str), field(data, "from", path, str))
        case "compaction":  # Swink records the counts, and not which messages went.
            return Compaction(
                removed_count=_number(data, "dropped_count", path),
                tokens_before=_number(data, "tokens_before", path),
                tokens_after=_number(data, "tokens_after", path),
            )
        case "label":
            return Label(
                field(data, "text", path, str), _newer={_INDEX: _number(data, "message_index", path)}
            )
        case "custom":
            name, value = field(data, "type_name", path, str), data.get("data")
            if name == _SYSTEM and isinstance(value, str):
                return Message.system(value)
            return State(value, name.removeprefix(_STATE)) if name.startswith(_STATE) else Custom(name, value)
    raise refusal("record.entry_type", "a type that Swink knows", kind)


def _write_model(provider: str | None, model: str | None, rest: Json) -> Json:
    return {"provider": provider or "", "model_id": model or "", "thinking_level": "off"} | rest


# Messages and their blocks.


def _number(raw: Json, key: str, path: str) -> int:
    """A required unsigned integer."""
    return unsigned(field(raw, key, path, int), f"{path}.{key}")


def _read_seconds(raw: Json, path: str, key: str = "timestamp") -> datetime:
    """A time in Unix seconds."""
    seconds = _number(raw, key, path)
    try:
        return datetime.fromtimestamp(seconds, UTC)
    except (ValueError, OverflowError, OSError):
        raise refusal(f"{path}.{key}", "a time in Unix seconds", seconds) from None


def _write_seconds(moment: datetime) -> int:
    """Whole seconds. Swink has no times before 1970."""
    return max(0, int(moment.timestamp()))


def _read_bill(raw: Json, path: str) -> tuple[Usage | None, float]:
    """The `usage` and the total `cost` of a message or a checkpoint."""
    field(raw, "usage", path, dict)
    cost = field(raw, "cost", path, dict).get("total")
    if not isinstance(cost, int | float) or not abs(cost) < 2**63:
        raise refusal(f"{path}.cost.total", "a number", cost)
    return usage_in(raw, "usage", lambda usage, at: Usage(*counts(usage, at, *_COUNTS))), float(cost)


def _read_message(raw: Json, path: str) -> Message:
    """The message in checked JSON values."""
    role = role_name(field(raw, "role", path, str))
    if role not in ("user", "assistant", "tool_result"):
        raise refusal(f"{path}.role", "user, assistant or tool_result", role)
    provider = field(raw, "provider", path, str) or None if role == "assistant" else None
    blocks = each_of(raw, "content", path, required=True)
    parts = [_read_block(block, at, provider) for block, at in blocks]
    message = Message("user", parts, timestamp=_read_seconds(raw, path))
    if role == "tool_result":
        if not isinstance(failed := raw.get("is_error"), bool):
            raise refusal(f"{path}.is_error", "true or false", failed)
        call_id = field(raw, "tool_call_id", path, str)
        message = Message.tool(call_id, parts, is_error=failed, timestamp=message.timestamp)
    elif role == "assistant":
        message.role, message.provider = "assistant", provider
        message.model = field(raw, "model_id", path, str) or None
        message.usage, message.cost = _read_bill(raw, path)
        message.stop_reason = field(raw, "stop_reason", path, str)
        if message.stop_reason not in _STOP_REASONS:
            raise refusal(f"{path}.stop_reason", f"one of {', '.join(_STOP_REASONS)}", message.stop_reason)
    return _RESIDUE.keep(message, _write_message(message)[0], raw)


def _write_message(message: Message) -> list[Json]:
    """A record for each tool result, then one for all else. Not for a system message."""
    stamp = _write_seconds(message.timestamp)
    written: list[Json] = [
        {
            "role": "tool_result",
            "tool_call_id": result.call_id,
            "content": [_write_block(part) for part in result.parts],
            "is_error": result.is_error,
            "timestamp": stamp,
            "details": None,
        }
        for result in message.tool_results
    ]
    content = [_write_block(part) for part in message.parts if not isinstance(part, ToolResult)]
    if message.role == "assistant":
        written.insert(0, {"role": "assistant", "content": content, **_reply(message), "timestamp": stamp})
    elif content or not written:
        written.append({"role": "user", "content": content, "timestamp": stamp})
    _RESIDUE.restore(message, written[0])
    return written


def _reply(message: Message) -> Json:
    usage, reason = message.usage or Usage(), message.stop_reason or ""
    counts = [usage.input_tokens, usage.output_tokens, usage.cache_read_tokens, usage.cache_write_tokens]
    counts = [max(0, count) for count in counts]
    if reason not in _STOP_REASONS:
        reason = _SYNONYMS.get(reason, "tool_use" if message.tool_calls else "stop")
    return {
        "provider": message.provider or "",
        "model_id": message.model or "",
        "usage": dict(zip(_COUNTS, counts, strict=True), total=sum(counts)),
        "cost": dict.fromkeys(_COUNTS, 0.0) | {"total": message.cost or 0.0},
        "stop_reason": reason,
        "error_message": None,
    }


def _read_block(raw: Json, path: str, provider: str | None) -> Part:
    part: Part
    match field(raw, "type", path, str):
        case "text":
            part = Text(field(raw, "text", path, str))
        case "thinking":
            signature = optional(raw, "signature", path, str)
            part = Thinking(field(raw, "thinking", path, str), signature, provider if signature else None)
        case "tool_call":
            part = _read_call(raw, path)
        case "image":
            part = _read_image(raw, path)
        case "extension":
            field(raw, "type_name", path, str)
            part = _RESIDUE.unknown(raw)
        case other:
            raise refusal(f"{path}.type", "text, thinking, tool_call, image or extension", other)
    return _RESIDUE.keep(part, _write_block(part), raw)


def _read_call(raw: Json, path: str) -> ToolCall:
    call = ToolCall(field(raw, "id", path, str), field(raw, "name", path, str))
    arguments, partial = field(raw, "arguments", path, object), optional(raw, "partial_json", path, str)
    if not isinstance(arguments, dict):
        call.invalid_arguments = dump(arguments)
        return _RESIDUE.note(call, parsed=True)
    call.arguments, call.invalid_arguments = arguments, None if arguments else partial
    return call


def _read_image(raw: Json, path: str) -> Part:
    source, at = field(raw, "source", path, dict), f"{path}.source"
    kind = field(source, "media_type", at, str)
    match field(source, "type", at, str):
        case "base64":
            return Image(data=field(source, "data", at, str), media_type=kind)
        case "url":
            return Image(url=field(source, "url", at, str), media_type=kind)
        case "file":  # A path on another machine, which no provider can fetch.
            return _RESIDUE.unknown(raw)
        case other:
            raise refusal(f"{at}.type", "base64, url or file", other)


def _write_block(part: Part) -> Json:
    block: Json
    match part:
        case Text():
            block = {"type": "text", "text": part.text}
        case Thinking():
            block = {"type": "thinking", "thinking": part.text, "signature": part.signature}
        case ToolCall():
            arguments, partial = deepcopy(part.arguments), part.invalid_arguments
            if partial is not None and _RESIDUE.of(part).get("parsed"):
                arguments, partial = parse(partial), None
            block = {"type": "tool_call", "id": part.id, "name": part.name}
            block |= {"arguments": arguments, "partial_json": partial}
        case Image() if part.data is not None or part.url is not None:
            kind = media_type(part)
            if kind is None:  # Swink requires one.
                kind = mimetypes.types_map.get("." + (part.url or "").rpartition(".")[2], "image/png")
            if part.data is None:
                block = {"type": "image", "source": {"type": "url", "url": part.url, "media_type": kind}}
            else:
                block = {"type": "image", "source": {"type": "base64", "media_type": kind, "data": part.data}}
        case UnknownPart(format=_RESIDUE.format) if isinstance(part.data, dict):
            block = deepcopy(part.data)
        case _:
            block = {"type": "extension", "type_name": "agentstate.part", "data": msgspec.to_builtins(part)}
    return _RESIDUE.restore(part, block)
