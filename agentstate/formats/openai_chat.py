"""The `messages` of OpenAI's Chat Completions API, and of servers that follow it."""

import hashlib
import json
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from copy import deepcopy
from itertools import chain
from typing import Any, Literal, NamedTuple

from msgspec.structs import replace

from agentstate.context import turns
from agentstate.context.turns import NO_TIME
from agentstate.context.valid import Repair
from agentstate.errors import FormatError, InvalidValue
from agentstate.formats._content import (
    Blocks,
    Residue,
    encode_each,
    image_url,
    inline_data,
    is_refusal,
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
    openai_usage,
    optional,
    read_items,
    read_role,
    role_name,
    stamp,
)
from agentstate.formats._keys import Keys, chat_keys
from agentstate.formats._request import RequestBuilder, legal_name, with_error_marked
from agentstate.records.base import brief
from agentstate.records.chat_extras import (
    CHAT,
    REASONING_KEYS,
    SIGNATURE_KEYS,
    is_chat_reasoning,
    said_beside,
)
from agentstate.records.entries import Message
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
    as_parts,
)

__all__ = ["decode", "encode", "to_request"]

_RESIDUE = Residue(CHAT)
_AUDIO_FORMATS = {"audio/wav": "wav", "audio/x-wav": "wav", "audio/mp3": "mp3", "audio/mpeg": "mp3"}
_MAX_CALLS = 128


def decode(data: object) -> list[Message]:
    """As `anthropic.decode`, for Chat Completions `data`. A completion must have one choice."""
    return [
        _read_completion(raw, path) if "choices" in raw and "role" not in raw else _read_message(raw, path)
        for raw, path in read_items(data, "messages")
    ]


def encode(messages: Iterable[Message]) -> list[dict[str, Any]]:
    """As `anthropic.encode`, but writes `messages` as Chat Completions messages."""
    return encode_each(messages, _write_messages)


def to_request(
    messages: Iterable[Message],
    *,
    on_repair: Callable[[Repair], object] | None = None,
    server: Literal["openai", "deepseek", "gemini", "kimi", "mistral"] | None = None,
) -> dict[str, Any]:
    """Build the keyword argument `messages` for `chat.completions.create`, valid whatever the history.

    Args:
        messages: A history from any format. It is not changed.
        on_repair: Called with each `Repair` that the request needed.
        server: Whose own rules to follow as well. By default OpenAI's rules hold, and reasoning in a compatible
            server's own keys goes back as it came.

    Raises:
        InvalidValue: As in `anthropic.to_request`, or `server` is none of these.
    """
    return Builder(server).build(messages, on_repair)


def claims(item: Mapping[str, Any]) -> bool:
    """Whether an item has a sign of this format, apart from its blocks."""
    own = {"choices", "tool_calls", "tool_call_id", "function_call", "reasoning_content"}
    return not own.isdisjoint(item) or role_name(item.get("role")) in ("tool", "function")


def claims_block(kind: str) -> bool:
    """Whether no other provider has this type of content block."""
    return kind in ("image_url", "input_audio", "file")


def _read_completion(raw: Json, path: str) -> Message:
    choices = each_of(raw, "choices", path, required=True)
    if len(choices) != 1:
        raise FormatError(f"{path}.choices has {len(choices)} choices, not 1; decode the message of one")
    choice, at = choices[0]
    message = _read_message(field(choice, "message", at, dict), f"{at}.message")
    stop_reason = optional(choice, "finish_reason", at, str)
    usage = openai_usage("prompt_tokens", "completion_tokens")
    return stamp([message], raw, path, "openai", stop_reason, usage)[0]


def _read_message(raw: Json, path: str) -> Message:
    if raw.get("role") in ("tool", "function"):
        return Message("tool", [_read_result(raw, path)])
    role = read_role(raw, path)
    content = _BLOCKS.read(raw, "content", path, role)
    message = Message(role, content)
    if role == "assistant":
        thinking, calls = _read_thinking(raw), _read_calls(raw, path)
        if thinking or calls:
            message.content = [*thinking, *as_parts(content), *calls]
            _RESIDUE.note(message, list=isinstance(content, list) and len(content) == 1)
    return _RESIDUE.keep(message, _write_message(message), raw)


def _write_messages(message: Message) -> list[Json]:
    results = []
    for part in message.parts:
        if isinstance(part, ToolResult):
            results.append(_RESIDUE.restore(part, _write_result(part)))
    if results and len(results) == len(message.content) and message.role == "tool":
        return results
    written = _write_message(message)
    if not written["content"] and message.parts and written.keys() == {"role", "content"}:
        return results
    written = _RESIDUE.restore(message, written)
    return [written, *results] if message.role == "assistant" else [*results, written]


def _write_message(message: Message) -> Json:
    written: Json = {"role": speaker(message), "content": message.content}
    if isinstance(message.content, str):
        return written
    body: list[Part] = []
    for part in message.content:
        if isinstance(part, Text):
            body.append(part)
        elif isinstance(part, RedactedThinking) and _RESIDUE.of(part).get("kind") == "chunk":
            body.append(_RESIDUE.unknown(json.loads(part.data)))
        elif message.role != "assistant" or not _write_beside_content(part, written):
            body.append(part)
    blocks = written["content"] = _BLOCKS.write(body, speaker(message))
    if message.role == "assistant" and len(blocks) < len(message.content):
        texts = [part.text for part in body if isinstance(part, Text)]
        if not blocks:
            written["content"] = None
        elif len(blocks) == len(texts) == 1 and not _RESIDUE.of(message).get("list"):
            written["content"] = texts[0]
    return written


def _write_beside_content(part: Part, written: Json) -> bool:
    """Write an assistant's part that has a key of its own in the message. False for any other part."""
    hints = _RESIDUE.of(part)
    if isinstance(part, ToolCall):
        call = _RESIDUE.restore(part, _write_call(part))
        if hints.get("kind") == "legacy":
            written["function_call"] = call
        else:
            written.setdefault("tool_calls", []).append(call)
    elif isinstance(part, Thinking):
        written.update(dict.fromkeys(hints.get("keys", ()), part.text))
    elif isinstance(part, RedactedThinking) and hints.get("kind") == "fields":
        written.update(json.loads(part.data))
    elif isinstance(part, UnknownPart) and hints.get("kind") == "call":
        written.setdefault("tool_calls", []).append(deepcopy(part.data))
    else:
        return False
    return True


def _read_thinking(raw: Json) -> list[Part]:
    keys_by_text: dict[str, list[str]] = {}  # Some servers send the same text under both keys.
    for key in ("reasoning_content", "reasoning"):
        if isinstance(text := raw.get(key), str) and text:
            keys_by_text.setdefault(text, []).append(key)
    return [_RESIDUE.note(Thinking(text), keys=keys) for text, keys in keys_by_text.items()]


def _read_calls(raw: Json, path: str) -> list[Part]:
    calls = [_read_call(call, at) for call, at in each_of(raw, "tool_calls", path)]
    if legacy := optional(raw, "function_call", path, dict):
        call = _RESIDUE.read_call("", legacy, f"{path}.function_call")
        call.id = call.name  # These calls have no id: a result names its function.
        _RESIDUE.note(call, kind="legacy")
        calls.append(_RESIDUE.keep(call, _write_call(call), legacy))
    return calls


def _read_call(raw: Json, path: str) -> Part:
    kind = optional(raw, "type", path, str) or "function"
    if kind != role_name(kind) in ("function", "custom"):  # A request takes no other spelling.
        raw["type"] = kind = role_name(kind)
    if kind not in ("function", "custom"):
        return _RESIDUE.note(_RESIDUE.unknown(raw), kind="call")
    call_id, body = optional(raw, "id", path, str) or "", field(raw, kind, path, dict)
    if kind == "custom":
        call = _RESIDUE.note(read_custom_call(call_id, body, f"{path}.custom"), kind=kind)
    else:
        call = _RESIDUE.read_call(call_id, body, f"{path}.function")
    return _RESIDUE.keep(call, _write_call(call), raw)


def _write_call(call: ToolCall) -> Json:
    kind = _RESIDUE.of(call).get("kind")
    if kind == "custom":
        return {"id": call.id, "type": "custom", "custom": write_custom_call(call)}
    function = _RESIDUE.write_call(call)
    return function if kind == "legacy" else {"id": call.id, "type": "function", "function": function}


def _read_result(raw: Json, path: str) -> ToolResult:
    legacy = raw["role"] == "function"
    call_id = field(raw, "name" if legacy else "tool_call_id", path, str)
    name = optional(raw, "name", path, str)
    result = ToolResult(call_id, _BLOCKS.read(raw, "content", path, "result"), name=name)
    _RESIDUE.note(result, kind="legacy" if legacy else name is not None and "named")
    return _RESIDUE.keep(result, _write_result(result), raw)


def _write_result(result: ToolResult) -> Json:
    kind, content = _RESIDUE.of(result).get("kind"), _BLOCKS.write_result(result.content)
    if kind == "legacy":
        return {"role": "function", "name": result.name or result.call_id, "content": content}
    # `name` is common in tool messages but is no part of the API, so only those that had it get it.
    if kind == "named":
        return without_none(role="tool", tool_call_id=result.call_id, name=result.name, content=content)
    return {"role": "tool", "tool_call_id": result.call_id, "content": content}


def _read_block(raw: Json, path: str) -> Part | None:
    kind = raw["type"]
    if kind == "text":
        return Text(field(raw, "text", path, str))
    if not claims_block(kind) or not isinstance(body := raw.get(kind), dict):
        return None
    path = f"{path}.{kind}"
    if kind == "image_url":
        return Image(**split_url(field(body, "url", path, str)))
    if kind == "input_audio":
        file = File(
            data=field(body, "data", path, str), media_type=f"audio/{field(body, 'format', path, str)}"
        )
    else:
        file = File(
            **split_url(optional(body, "file_data", path, str), "data"),
            file_id=optional(body, "file_id", path, str),
            filename=optional(body, "filename", path, str),
        )
    return _RESIDUE.note(file, kind=kind != _file_kind(file) and kind)


def _file_kind(file: File) -> str:
    usual = "input_audio" if file.data is not None and file.media_type in _AUDIO_FORMATS else "file"
    return str(_RESIDUE.of(file).get("kind", usual))


def _write_block(part: Part, place: str) -> Json | None:
    if isinstance(part, Text):
        return {"type": "text", "text": part.text}
    if isinstance(part, Image) and (url := image_url(part)) is not None:
        return {"type": "image_url", "image_url": {"url": url}}
    if not isinstance(part, File) or (part.data is None and part.file_id is None):
        return None
    if _file_kind(part) == "input_audio":
        kind = part.media_type or ""
        audio = {"data": part.data, "format": _AUDIO_FORMATS.get(kind, kind.removeprefix("audio/"))}
        return {"type": "input_audio", "input_audio": audio}
    file = without_none(file_data=inline_data(part), file_id=part.file_id, filename=part.filename)
    return {"type": "file", "file": file}


def _fits(part: Part, place: str) -> bool:
    return isinstance(part, Text) or place == "user"


_BLOCKS = Blocks(_RESIDUE, _read_block, _write_block, _fits)


# What the API asks of a request, beyond a valid view.


class _Server(NamedTuple):
    """The keys that a server takes, and where it takes reasoning back: under these keys, or as a "chunk"."""

    keys: Keys
    reasoning: tuple[str, ...]


def _server(*reasoning: str, call: str = "", block: str = "") -> _Server:
    message = " ".join(f"{key}!" for key in reasoning if key != "chunk")
    return _Server(chat_keys(message=message, call=call, block=block), reasoning)


_SERVERS = {
    None: _server(
        *REASONING_KEYS,
        "chunk",
        call=" ".join(f"{key}!" for key in SIGNATURE_KEYS),
        block="prompt_cache_breakpoint*! cache_control!",
    ),
    "openai": _server(block="prompt_cache_breakpoint*!"),
    "deepseek": _server("reasoning_content"),
    "gemini": _server("extra_content", call="extra_content!"),
    "kimi": _server("reasoning_content"),
    "mistral": _server("chunk"),
}
_UNSIGNED = "skip_thought_signature_validator"  # Google's placeholder, for a call that another model made.
_NO_REASONING = {"deepseek": "", "kimi": " "}  # Both want the key, and Kimi takes "" for missing.
_RESULTS_SEEN = "I have the results."


class Builder(RequestBuilder):
    """Builds the `messages` of one request."""

    foreign_file_ids = "file_"
    blocks = _BLOCKS

    def __init__(self, server: str | None = None) -> None:
        if not isinstance(server, str | None) or server not in _SERVERS:
            raise InvalidValue(f"server must be one of {', '.join(map(repr, _SERVERS))}, not {brief(server)}")
        super().__init__()
        self.server = server
        self.rules = _SERVERS[server]

    def carries(self, part: Part, place: str) -> bool:
        """Media in a result counts as the user's, since it moves to a user message."""
        if is_chat_reasoning(part):
            hints = _RESIDUE.of(part)
            keys = hints.get("keys", ["chunk"])
            if isinstance(part, RedactedThinking) and hints.get("kind") == "fields":
                keys = json.loads(part.data)
            return place == "assistant" and any(key in self.rules.reasoning for key in keys)
        if isinstance(part, UnknownPart):
            fits = place == "user" or (place == "assistant" and is_refusal(part))
            return fits and super().carries(part, place)
        return super().carries(part, "user" if place == "result" else place)

    def write(self, view: list[Message]) -> Json:
        """The request, with each message of calls directly before its results."""
        items: list[Json] = []
        ids: dict[str, str] = {}
        taken = self.seen["calls"]
        for message in chain.from_iterable(map(self._arranged, turns.each_exchange(view))):
            if self.server in (None, "openai") and turns.is_plain(message):
                items += _write_messages(message)
                continue
            for written in _write_messages(message):
                item = self._finished(written, message)
                if self.server == "mistral" and items:
                    items += self._bridge(items[-1], item, message)
                if self.server in ("mistral", "kimi"):
                    self._rename_calls(item, message, ids, taken)
                items.append(item)
        return {"messages": items}

    def _bridge(self, before: Json, item: Json, message: Message) -> list[Json]:
        """Mistral takes only the model's turn after a result, and no system message after the model's."""
        if item["role"] == "system" and before["role"] in ("assistant", "tool"):
            self.report("turn", message, "gave a later system message as the user's")
            item["role"] = "user"
        if (before["role"], item["role"]) != ("tool", "user"):
            return []
        self.report("turn", message, "put an assistant turn between a result and the user's turn")
        return [{"role": "assistant", "content": _RESULTS_SEEN}]

    def _rename_calls(self, item: Json, message: Message, ids: dict[str, str], taken: set[str]) -> None:
        if item["role"] == "tool":
            item["tool_call_id"] = ids[item["tool_call_id"]]
        for call in item.get("tool_calls", ()):
            given, name = call["id"], call[call["type"]]["name"]
            new = _kimi_id(given, name, taken) if self.server == "kimi" else _mistral_id(given, taken)
            if new != given:
                self.report("call_id", message, f"renamed the call {given!r} to {new!r}")
            call["id"] = ids[given] = new
            taken.add(new)

    def _arranged(self, exchange: turns.Exchange) -> Iterator[Message]:
        if not exchange.results or _is_arranged(exchange):
            yield from exchange.messages
            return
        first = next(index for index, message in enumerate(exchange.said) if message.tool_calls)
        yield from exchange.said[:first]
        lead = exchange.said[first]
        parts = [part for message in exchange.said[first:] for part in message.parts]
        calls = [self._modern(part, lead) for part in parts if isinstance(part, ToolCall)]
        words: list[Part] = [part for part in parts if not isinstance(part, ToolCall)]
        batch_of = {call.id: index // _MAX_CALLS for index, call in enumerate(calls)}
        batches: list[list[Message]] = [[] for _ in range(0, len(calls), _MAX_CALLS)]
        if len(batches) > 1:
            self.report("turn", lead, f"split {len(calls)} calls into messages of at most {_MAX_CALLS}")
        media: list[Part] = []
        for message in exchange.results:
            for result in message.tool_results:
                result = self._without_media(self._modern_result(result), message, media)
                batches[batch_of[result.call_id]].append(replace(message, content=[result], extra=None))
        for index, results in enumerate(batches):
            batch = calls[index * _MAX_CALLS : (index + 1) * _MAX_CALLS]
            yield replace(lead, content=[*([] if index else words), *batch])
            yield from results
        if media:
            yield Message("user", media, timestamp=NO_TIME)

    def _modern(self, call: ToolCall, message: Message) -> ToolCall:
        if not _is_legacy(call):
            return call
        self.report("content", message, f"made the function_call of {call.name!r} a tool call")
        return replace(call, extra=None)

    def _modern_result(self, result: ToolResult) -> ToolResult:
        return with_error_marked(replace(result, extra=None) if _is_legacy(result) else result)

    def _without_media(self, result: ToolResult, message: Message, media: list[Part]) -> ToolResult:
        """The result as text alone. Its images and files are added to `media`."""
        moved = [part for part in result.parts if isinstance(part, Media)]
        if not moved:
            return result
        self.report("content", message, f"moved the media of the result {result.call_id!r} to a user turn")
        media += [Text(f"[Attached to the result of the call {result.call_id}:]"), *moved]
        pointer = Text("[An attachment follows the results.]")
        return replace(
            result, content=[pointer if isinstance(part, Media) else part for part in result.parts]
        )

    def _finished(self, written: Json, message: Message) -> Json:
        item = self._as_spoken(written) if written["role"] == "assistant" else dict(written)
        role = item["role"]
        for key in item.keys() & (_ASSISTANT_ONLY if role != "assistant" else ()):
            del item[key]
        if role != "tool":
            item.pop("tool_call_id", None)
        if message.tool_calls:
            item["tool_calls"] = [_finished_call(call) for call in item["tool_calls"]]
        else:
            item.pop("tool_calls", None)
        if role == "tool":
            item["content"] = item.get("content") or ""
        elif item.get("content") == []:
            item["content"] = None
        name = item.pop("name", None)
        if name and isinstance(name, str) and (self.server, role == "tool") not in _NAMELESS:
            item["name"] = legal_name(name)
        self._follow_server(item)
        changed = item != written
        if self.rules.keys.prune(item, "messages") or changed:
            self.report("content", message, "left out or mended fields that a request cannot have")
        return item

    def _as_spoken(self, written: Json) -> Json:
        """An assistant's turn with its refusal or audio in a key of its own, or else as text, but not both."""
        item = dict(written)
        audio = item.get("audio")
        expires = audio.get("expires_at") if isinstance(audio, dict) else None
        if self.server not in (None, "openai"):
            item.pop("refusal", None)
            item.pop("audio", None)
        elif not said_beside({"audio": audio}) or (isinstance(expires, int) and expires < time.time()):
            item.pop("audio", None)  # The server has forgotten that id.
        elif isinstance(expires, int):
            self.expires_at = min(self.expires_at, expires)
        if (said := said_beside(item)) and item.get("content") in (said, [{"type": "text", "text": said}]):
            item["content"] = None
        return item

    def _follow_server(self, item: Json) -> None:
        if item["role"] == "developer" and self.server not in (None, "openai"):
            item["role"] = "system"
        if item["role"] != "assistant":
            return
        calls = item.get("tool_calls")
        if self.server == "deepseek" or (self.server == "kimi" and calls):
            item["reasoning_content"] = item.get("reasoning_content") or _NO_REASONING[self.server]
        elif self.server == "gemini" and calls and not calls[0].get("extra_content"):
            calls[0]["extra_content"] = {"google": {"thought_signature": _UNSIGNED}}


_ASSISTANT_ONLY = (*REASONING_KEYS, "refusal", "audio")
_NAMELESS = {("openai", True), ("deepseek", True), ("mistral", False)}  # A server, and whether in a result.


def _is_arranged(exchange: turns.Exchange) -> bool:
    """Whether one message has the calls, after its words, and each result is a message of text that needs no mark."""
    if len(exchange.said) > 1 or len(exchange.results) > _MAX_CALLS:
        return False
    parts = exchange.said[0].parts
    for at, message in enumerate(exchange.results, -len(exchange.results)):
        call, result = parts[at], message.parts[0]
        if type(call) is not ToolCall or type(result) is not ToolResult or len(message.content) > 1:
            return False
        if message.extra or call.extra or result.extra or result.is_error or type(result.content) is not str:
            return False
    return True


def _is_legacy(part: Part) -> bool:
    return _RESIDUE.of(part).get("kind") == "legacy"


def _finished_call(call: Json) -> Json:
    if call.get("type") == "custom":
        return call
    function = call["function"] | {"arguments": sendable(call["function"].get("arguments"))}
    return call | {"type": "function", "function": function}


def _mistral_id(given: str, taken: set[str]) -> str:
    """Nine letters or digits, the same in every request."""
    found = given
    while found in taken or not re.fullmatch("[A-Za-z0-9]{9}", found):
        found = hashlib.sha256(found.encode()).hexdigest()[:9]
    return found


def _kimi_id(given: str, name: str, taken: set[str]) -> str:
    """`functions.name:number`. Kimi's own ids keep the number that they had before a view made them legal."""
    own = re.fullmatch(rf"functions_{name}_(\d+)", given)
    number = int(own[1]) if own else len(taken)
    while (found := f"functions.{name}:{number}") in taken:
        number += 1
    return found
