"""Starweaver's messages, resumable states and session archives."""

import base64
from collections.abc import Callable, Iterable
from copy import deepcopy
from datetime import UTC, datetime
from typing import Any

import msgspec
from msgspec.structs import replace

from agentstate.context.turns import NO_TIME
from agentstate.errors import FormatError, InvalidValue
from agentstate.formats._content import (
    Residue,
    checked,
    difference,
    dump,
    encoding,
    media_type,
    parse,
    patched,
    split_url,
    without_none,
)
from agentstate.formats._fields import (
    Json,
    UnsupportedVersion,
    counts,
    each_of,
    field,
    inclusive_usage,
    objects,
    optional,
    own_object,
    read_items,
    refusal,
    usage_in,
)
from agentstate.records.base import Record, brief
from agentstate.records.checkpoints import NEVER_WRITTEN, ResumableState
from agentstate.records.entries import Message, Usage, billed
from agentstate.records.parts import (
    File,
    Image,
    Media,
    Part,
    RedactedThinking,
    Text,
    Thinking,
    ToolCall,
    ToolResult,
    UnknownPart,
)
from agentstate.records.pause import CallStatus, PendingToolCall
from agentstate.records.values import check_storable

__all__ = ["Archive", "decode", "decode_archive", "decode_state", "encode", "encode_archive", "encode_state"]

_SCHEMA = "starweaver.context.resumable_state"
ARCHIVE_FORMAT = "starweaver.session.archive"

_FIELDS = [name for name in ResumableState.__struct_fields__ if name != "_newer"]
_TRANSLATED = ("message_history", "pending_tool_returns", "subagent_history", "user_prompts", "started_at")
_PLAIN = [name for name in _FIELDS if name not in _TRANSLATED]
_WAITING: dict[str, CallStatus] = {
    "pending_approval_tool_returns": "needs_approval",
    "deferred_tool_returns": "unknown",
}
_FINISHES = {
    **dict.fromkeys(("stop", "end_turn", "stop_sequence", "completed"), "stop"),
    **dict.fromkeys(("length", "max_tokens", "max_output_tokens"), "length"),
    **dict.fromkeys(("tool_calls", "tool_use", "function_call"), "tool_calls"),
    **dict.fromkeys(("content_filter", "refusal"), "content_filter"),
}
_RESIDUE = Residue("starweaver")
_INVALID = "starweaver_invalid_tool_arguments"
_ANY_BYTES = "application/octet-stream"


class Archive(Record):
    """A saved Starweaver session.

    Attributes:
        state: Its resumable state.
        fields: All its other keys, such as `mode` and `last_run_state`.
    """

    state: ResumableState
    fields: dict[str, Any] = {}

    @property
    @encoding("archive")
    def waiting_calls(self) -> list[PendingToolCall]:
        """The calls that the last run waits on: `needs_approval`, or `unknown` for a deferred result.

        Raises `FormatError` if `last_run_state` is not as Starweaver writes it.
        """
        path = "archive.last_run_state"
        run = optional(self.fields, "last_run_state", "archive", dict) or {}
        made = [call for message in self.state.message_history for call in message.tool_calls]
        made += [_read_call(raw, at) for raw, at in each_of(run, "pending_tool_calls", path)]
        arguments = {call.id: call.arguments for call in made}
        return [
            PendingToolCall(result.call_id, result.name or "", arguments.get(result.call_id, {}), status)
            for key, status in _WAITING.items()
            for result in (read_return(raw, at) for raw, at in each_of(run, key, path))
        ]


def decode(data: object) -> list[Message]:
    """As `anthropic.decode`, for Starweaver's requests and responses. Each part of a request is a message.

    `data` is one of them, a list of them, or an object with that list under "message_history".
    """
    return _read_history([raw for raw, _ in read_items(data, "message_history")], "data")


def encode(messages: Iterable[Message]) -> list[Json]:
    """As `anthropic.encode`, but writes `messages` as Starweaver's requests and responses."""
    listed = checked(messages)
    with encoding("messages"):
        return _write_history(listed)


def decode_state(data: object) -> ResumableState:
    """Decode `data`, a resumable state as parsed JSON, either bare or in its versioned envelope.

    Raises `FormatError`, with the path of the value at fault, if it is not in this format. If the version is
    not 1, the error is a `VersionError` too.
    """
    raw = own_object(data, "state")
    if raw.get("format") == ARCHIVE_FORMAT:
        raise FormatError("this is a session archive, not a state: use decode_archive")
    if "schema" not in raw and "version" not in raw:
        return _read_state(raw, "state")
    schema, version = field(raw, "schema", "envelope", str), field(raw, "version", "envelope", int)
    payload = field(raw, "payload", "envelope", dict)
    if schema != _SCHEMA:
        raise FormatError(f"wrong schema: expected {_SCHEMA!r}, not {brief(schema)}")
    _check_version(version, "state")
    return _read_state(payload, "payload")


def _check_version(version: int, what: str) -> None:
    if version != 1 or version is True:
        raise UnsupportedVersion(
            f"unsupported version {brief(version)} of a Starweaver {what}: only 1 is known"
        )


def _read_state(raw: Json, path: str) -> ResumableState:
    def listed(key: str) -> tuple[list[Any], str]:
        return optional(raw, key, path, list) or [], f"{path}.{key}"

    field(raw, "agent_id", path, str)
    state = _typed({key: raw[key] for key in _PLAIN if raw.get(key) is not None}, path, FormatError)
    state.message_history = _read_history(*listed("message_history"))
    state.pending_tool_returns = [read_return(*each) for each in each_of(raw, "pending_tool_returns", path)]
    agents, at = optional(raw, "subagent_history", path, dict) or {}, f"{path}.subagent_history"
    state.subagent_history = {id: _read_history(field(agents, id, at, list), f"{at}.{id}") for id in agents}
    if raw.get("user_prompts") is not None:
        state.user_prompts = _read_content(*listed("user_prompts"))
    kept = {key: value for key, value in raw.items() if key not in _FIELDS}
    if (started := raw.get("started_at")) is not None:
        state.started_at = _read_time(started, f"{path}.started_at")
        if _write_time(state.started_at) != started:
            kept["started_at"] = started  # Starweaver's times have nanoseconds.
    state._newer = kept or msgspec.UNSET
    return state


def _typed(plain: Json, path: str, error_type: type[InvalidValue]) -> ResumableState:
    try:
        return msgspec.convert(plain, ResumableState)
    except msgspec.ValidationError as error:
        problem, _, place = str(error).partition(" - at `$")
        raise error_type(f"{path}{place.rstrip('`')}: {problem}") from error


@encoding("state")
def encode_state(state: ResumableState, *, envelope: bool = False) -> Json:
    """Encode a `state` as a JSON object, without empty fields, `shell_env` or the two legacy approval lists.

    It is bare, as Starweaver restores it, unless `envelope` asks for the versioned envelope. Raises
    `InvalidValue` if it is not a `ResumableState`, or has a field that cannot be encoded.
    """
    if not isinstance(state, ResumableState):
        raise InvalidValue(f"state must be a ResumableState, not {brief(state)}")
    given = {name: getattr(state, name) for name in _PLAIN if name not in NEVER_WRITTEN}
    check_storable(replace(state, message_history=[], subagent_history={}), "state")
    _typed(given, "state", InvalidValue)
    given = deepcopy(given) | {
        "message_history": _write_history(state.message_history),
        "pending_tool_returns": [_write_return(result) for result in state.pending_tool_returns],
        "subagent_history": {id: _write_history(said) for id, said in state.subagent_history.items()},
    }
    written = {name: value for name, value in given.items() if value not in (None, [], {})}
    if state.user_prompts is not None:
        written["user_prompts"] = _write_parts(state.user_prompts, _write_item)
    kept = deepcopy(state._newer or {})
    stated = kept.pop("started_at", None)
    if state.started_at is not None:
        unchanged = stated and _read_time(stated, "state.started_at") == state.started_at
        written["started_at"] = stated if unchanged else _write_time(state.started_at)
    written |= kept
    return {"schema": _SCHEMA, "version": 1, "payload": written} if envelope else written


def decode_archive(data: object) -> Archive:
    """As `decode_state`, for `data` that Starweaver's `SessionArchive` saved."""
    raw = own_object(data, "archive")
    if (found := field(raw, "format", "archive", str)) != ARCHIVE_FORMAT:
        raise FormatError(f"archive.format must be {ARCHIVE_FORMAT!r}, not {brief(found)}")
    _check_version(field(raw, "version", "archive", int), "archive")
    state = _read_state(field(raw, "state", "archive", dict), "archive.state")
    return Archive(state, {key: raw[key] for key in raw if key not in ("format", "version", "state")})


@encoding("archive")
def encode_archive(archive: Archive) -> Json:
    """The inverse of `decode_archive`. The state of `archive`, and the errors, are as in `encode_state`."""
    if not isinstance(archive, Archive):
        raise InvalidValue(f"archive must be an Archive, not {brief(archive)}")
    state = encode_state(archive.state)
    return {"format": ARCHIVE_FORMAT, "version": 1, "state": state, **deepcopy(archive.fields)}


# Requests and responses. Each part of a request is a message, since each has its own role.


def _read_time(text: object, path: str) -> datetime:
    """An RFC 3339 time, to the microsecond."""
    try:
        time = msgspec.convert(text, datetime)
    except (msgspec.ValidationError, UnicodeEncodeError) as error:
        raise refusal(path, "an RFC 3339 time", text) from error
    if time.tzinfo is None:
        raise refusal(path, "a time with an offset", text)
    return time


def _write_time(time: datetime) -> str:
    """A time in UTC."""
    return time.astimezone(UTC).isoformat().replace("+00:00", "Z")


def _read_history(items: list[Any], path: str) -> list[Message]:
    return [message for raw, at in objects(items, path) for message in _read_message(raw, at)]


def _read_message(raw: Json, path: str) -> list[Message]:
    kind = field(raw, "kind", path, str)
    if kind not in ("request", "response"):
        return [_RESIDUE.note(Message.user(_RESIDUE.unknown(raw), timestamp=NO_TIME), kind="message")]
    items = field(raw, "parts", path, list)
    if kind == "response":
        messages = [_read_response(raw, items, path)]
    else:
        messages = [_read_request_part(item, at) for item, at in objects(items, f"{path}.parts")]
        messages = messages or [_RESIDUE.note(Message.user(""), kind="empty")]
    stated = optional(raw, "timestamp", path, str)
    time = NO_TIME if stated is None else _read_time(stated, f"{path}.timestamp")
    for index, message in enumerate(messages):
        message.timestamp = time
        _RESIDUE.note(message, joined=index > 0)
    frame = {key: value for key, value in raw.items() if key != "parts"}
    _RESIDUE.note(messages[0], frame=difference(_write_frame(messages[0]), frame))
    return messages


def _read_response(raw: Json, items: list[Any], path: str) -> Message:
    provider = optional(optional(raw, "provider", path, dict) or {}, "name", f"{path}.provider", str)
    usage = optional(raw, "usage", path, dict)
    message = Message(
        "assistant",
        [_read_reply_part(part, at, provider) for part, at in objects(items, f"{path}.parts")],
        model=optional(raw, "model_name", path, str),
        provider=provider,
        usage=usage_in(raw, "usage", _read_usage),
        stop_reason=optional(raw, "finish_reason", path, str),
    )
    return _RESIDUE.note(message, no_usage=usage is None)


def _read_usage(raw: Json, path: str) -> Usage | None:
    keys = ("input_tokens", "output_tokens", "cache_read_tokens", "cache_write_tokens", "requests")
    *tokens, requests = counts(raw, path, *keys)
    return inclusive_usage(*tokens) if requests or any(tokens) else None


def _read_request_part(raw: Json, path: str) -> Message:
    match kind := field(raw, "kind", path, str):
        case "system_prompt" | "instruction":
            message = Message.system(field(raw, "text", path, str))
        case "user_prompt":
            message = Message("user", _read_content(field(raw, "content", path, list), f"{path}.content"))
        case "tool_return":
            fields = {key: value for key, value in raw.items() if key != "kind"}
            message = Message("tool", [read_return(fields, path)])
        case "retry_prompt":
            text, call_id = field(raw, "text", path, str), optional(raw, "tool_call_id", path, str)
            message = Message.user(text) if call_id is None else Message.tool(call_id, text, is_error=True)
        case _:
            return _RESIDUE.note(Message.user(_RESIDUE.unknown(raw)), kind="part")
    _RESIDUE.note(message, kind=kind)
    return _RESIDUE.keep(message, _write_request_parts(message, {})[0], raw)


def _write_history(messages: Iterable[Message]) -> list[Json]:
    """The inverse of `_read_history`. Results that follow one another share a request."""
    history: list[Json] = []
    names: dict[str, str] = {}
    previous = None
    for message in checked(messages):
        hints = _RESIDUE.of(message)
        names.update((call.id, call.name) for call in message.tool_calls)
        if hints.get("kind") == "message" and (kept := _kept_whole(message)):
            history += kept
            previous = None
            continue
        if message.role == "assistant":
            written = _write_parts(message.parts, _write_reply_part)
        elif written := _write_request_parts(message, names):
            _RESIDUE.restore(message, written[0])
        joins = hints.get("joined") if hints else message.role == previous == "tool"
        if joins and previous is not None and "assistant" not in (previous, message.role):
            history[-1]["parts"] += written
        else:
            history.append(patched(_write_frame(message), hints.get("frame", {})) | {"parts": written})
        previous = message.role
    return history


def _kept_whole(message: Message) -> list[Json]:
    only_unknown = all(isinstance(part, UnknownPart) for part in message.parts)
    return _write_parts(message.parts, _write_item) if only_unknown else []


def _write_request_parts(message: Message, names: dict[str, str]) -> list[Json]:
    kind, results = _RESIDUE.of(message).get("kind"), message.tool_results
    if kind == "part" and (kept := _kept_whole(message)):
        return kept
    if kind == "empty" and not message.parts:
        return []
    if message.role == "system":
        return [{"kind": kind if kind == "instruction" else "system_prompt", "text": message.text}]
    if kind == "retry_prompt":
        return [
            without_none(kind=kind, text=message.text, tool_call_id=results[0].call_id if results else None)
        ]
    written = [
        {"kind": "tool_return", **_write_return(each, names.get(each.call_id, ""))} for each in results
    ]
    # A tool return is JSON, so a result's media follow it as the user's.
    said: list[Part] = [part for each in results for part in each.parts if isinstance(part, Media)]
    said += [part for part in message.parts if not isinstance(part, ToolResult)]
    if said or not results:
        written.append({"kind": "user_prompt", "content": _write_parts(said, _write_item)})
    return written


def _write_frame(message: Message) -> Json:
    """All of a request or response but its parts."""
    frame = without_none(
        kind="request",
        timestamp=None if message.timestamp == NO_TIME else _write_time(message.timestamp),
        metadata=deepcopy(message.metadata) or None,
    )
    if message.role != "assistant":
        return frame
    no_usage = _RESIDUE.of(message).get("no_usage") and not message.usage
    return frame | without_none(
        kind="response",
        usage=None if no_usage else _write_usage(message.usage),
        model_name=message.model,
        provider=None if message.provider is None else {"name": message.provider},
        finish_reason=message.stop_reason and _FINISHES.get(message.stop_reason, "unknown"),
    )


def _write_usage(reported: Usage | None) -> Json:
    usage = reported or Usage()
    return {
        "requests": int(reported is not None),
        "input_tokens": usage.total_tokens - usage.output_tokens,
        "cache_write_tokens": usage.cache_write_tokens,
        "cache_read_tokens": usage.cache_read_tokens,
        "output_tokens": usage.output_tokens,
        "total_tokens": usage.total_tokens,
        "tool_calls": 0,
    }


def add_usage(total: Json, messages: Iterable[Message]) -> Json:
    """Starweaver's usage object `total`, with that of the messages added. Empty if it is all zero."""
    total = dict(total)
    for message in billed(messages):
        if message.usage:
            usage = _write_usage(message.usage)
            patched({"usage": usage}, _RESIDUE.of(message).get("frame", {}))
            for key, value in usage.items():
                if isinstance(value, int) and isinstance(total.get(key, 0), int):
                    total[key] = total.get(key, 0) + value
    return total if any(total.values()) else {}


# Prompt content, response parts and tool returns.


def _media(raw: Json, path: str, **source: Any) -> Image | File:
    kind = field(raw, "media_type", path, str)
    return (Image if kind.startswith("image/") else File)(**source | {"media_type": kind})


def _read_content(items: list[Any], path: str) -> list[Part]:
    """The content of a user's prompt."""
    return [_read_item(raw, at) for raw, at in objects(items, path)]


def _read_item(raw: Json, path: str) -> Part:
    part: Part
    match kind := field(raw, "kind", path, str):
        case "text":
            part = Text(field(raw, "text", path, str))
        case "image_url":
            part = Image(url=field(raw, "url", path, str))
        case "file_url":
            part = _media(raw, path, url=field(raw, "url", path, str))
        case "data_url":
            part = _media(raw, path, **split_url(field(raw, "data_url", path, str)))
        case "binary":
            values = field(raw, "data", path, list)
            if not all(type(value) is int and 0 <= value < 256 for value in values):
                raise refusal(f"{path}.data", "a list of byte values", values)
            part = _media(raw, path, data=base64.b64encode(bytes(values)).decode())
        case _:
            return _RESIDUE.unknown(raw)
    if (_write_item(part) or {}).get("kind") != kind:
        _RESIDUE.note(part, kind=kind)
    return _RESIDUE.keep(part, _write_item(part) or {}, raw)


def _write_parts(parts: list[Part], write: Callable[[Part], Json | None]) -> list[Json]:
    """The parts of a prompt or a response, without those that `write` has no shape for."""
    return [_RESIDUE.restore(part, item) for part in parts if (item := write(part)) is not None]


def _write_item(part: Part) -> Json | None:
    if isinstance(part, Text):
        return {"kind": "text", "text": part.text}
    if not isinstance(part, Media):
        own: Json | None = _RESIDUE.write_unknown(part)
        return own
    hint, kind = _RESIDUE.of(part).get("kind"), media_type(part) or _ANY_BYTES
    if part.data is not None and hint == "binary":
        return {"kind": "binary", "data": list(base64.b64decode(part.data)), "media_type": kind}
    if part.data is not None or (part.url is not None and hint == "data_url"):
        return {"kind": "data_url", "data_url": _url(part), "media_type": kind}
    if part.url is None:
        return None
    if isinstance(part, Image) and hint != "file_url":
        return {"kind": "image_url", "url": part.url}
    return {"kind": "file_url", "url": part.url, "media_type": kind}


def _url(part: Media) -> str | None:
    return part.url if part.data is None else f"data:{media_type(part) or _ANY_BYTES};base64,{part.data}"


def _read_reply_part(raw: Json, path: str, provider: str | None) -> Part:
    part: Part
    match kind := field(raw, "kind", path, str):
        case "text" | "provider_text":
            part = Text(field(raw, "text", path, str))
        case "thinking" | "provider_thinking":
            source = optional(raw, "provider", path, dict) or {}
            named = optional(source, "provider_name", f"{path}.provider", str)
            part = Thinking(
                field(raw, "text", path, str), optional(raw, "signature", path, str), named or provider
            )
            _RESIDUE.note(part, unnamed=not named)
        case "tool_call":
            part = _read_call(raw, path)
        case "provider_tool_call":
            part = _RESIDUE.note(_read_call(field(raw, "call", path, dict), f"{path}.call"), nested=True)
        case "file":
            part = _media(raw, path, url=field(raw, "url", path, str))
        case _:
            return _RESIDUE.unknown(raw)
    return _RESIDUE.keep(part, _write_reply_part(part) or {"kind": kind}, raw)


def _write_reply_part(part: Part) -> Json | None:
    match part:
        case Text():
            return {"kind": "text", "text": part.text}
        case Thinking():
            plain = without_none(kind="thinking", text=part.text, signature=part.signature)
            if part.provider is None or _RESIDUE.of(part).get("unnamed"):
                return plain
            return plain | {"kind": "provider_thinking", "provider": {"provider_name": part.provider}}
        case RedactedThinking():
            return {
                "kind": "provider_opaque",
                "item_type": "redacted_thinking",
                "payload": {"type": "redacted_thinking", "data": part.data},
                "provider": without_none(provider_name=part.provider),
            }
        case ToolCall():
            call = {"id": part.id, "name": part.name, "arguments": _write_arguments(part)}
            nested = _RESIDUE.of(part).get("nested")
            return {"kind": "provider_tool_call", "call": call} if nested else {"kind": "tool_call", **call}
        case Image() | File() if (url := _url(part)) is not None:
            return {"kind": "file", "url": url, "media_type": media_type(part) or _ANY_BYTES}
    own: Json | None = _RESIDUE.write_unknown(part)
    return own


def _read_call(raw: Json, path: str) -> ToolCall:
    """The call in an object with an `id`, a `name` and `arguments`, which may be any JSON."""
    given = raw.get("arguments")
    call = ToolCall(field(raw, "id", path, str), field(raw, "name", path, str), *_read_arguments(given))
    return _RESIDUE.note(call, arguments=not isinstance(given, dict) and [given])


def _read_arguments(given: Any) -> tuple[Json, str | None]:
    if isinstance(given, dict):
        invalid = given.get("kind") == _INVALID and isinstance(given.get("raw"), str)
        return ({}, given["raw"]) if invalid else (given, None)
    if isinstance(given, str):
        return (parsed, None) if isinstance(parsed := parse(given), dict) else ({}, given)
    return {}, None if given is None else dump(given)


def _write_arguments(call: ToolCall) -> Any:
    for given in _RESIDUE.of(call).get("arguments", []):
        # Compared as text, because True == 1 in Python.
        if dump(_read_arguments(given)) == dump((call.arguments, call.invalid_arguments)):
            return deepcopy(given)
    if call.invalid_arguments is not None and not call.arguments:
        return {"kind": _INVALID, "raw": call.invalid_arguments, "error": "not a JSON object"}
    return deepcopy(call.arguments)


def read_return(raw: Json, path: str) -> ToolResult:
    """A tool return without its `kind`. Content that is not a string becomes JSON text."""
    content = field(raw, "content", path, object)
    result = ToolResult(
        field(raw, "tool_call_id", path, str),
        content if isinstance(content, str) else dump(content),
        raw.get("is_error") is True,
        field(raw, "name", path, str),
    )
    _RESIDUE.note(result, json=not isinstance(content, str))
    return _RESIDUE.keep(result, _write_return(result), raw)


def _write_return(result: ToolResult, name: str = "") -> Json:
    """The inverse of `read_return`. `name` is the call's, for a result that has none."""
    content: Any = result.text
    if _RESIDUE.of(result).get("json") and dump(value := parse(content)) == content:
        content = value
    written = {"tool_call_id": result.call_id, "name": result.name or name, "content": content}
    return _RESIDUE.restore(result, written | {"is_error": result.is_error})
