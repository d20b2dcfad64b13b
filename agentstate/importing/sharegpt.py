"""ShareGPT data sets: turns of `from` and `value`, with calls as LLaMA-Factory or Hermes writes them."""

import re
from typing import Any

from agentstate.formats._content import parse
from agentstate.formats._fields import Json, each_of, field, refusal, role_name
from agentstate.importing.chats import Turns, as_text, conversation, listed, read_all
from agentstate.importing.documents import Document
from agentstate.importing.found import Found, Reading
from agentstate.records.base import now_utc
from agentstate.records.entries import Custom, Rewind, SessionEntry
from agentstate.records.parts import Text, Thinking

_KEYS = ("conversations", "conversation", "items", "messages")
_ALIASES = {
    "system": "system developer",
    "user": "human user prompter",
    "assistant": "gpt assistant chatgpt model bot ai bing bard claude",
    "call": "function_call function-call tool_call",
    "result": "observation tool function function_response function-response tool_response",
}
_ROLES = {alias: role for role, aliases in _ALIASES.items() for alias in aliases.split()}
_THOUGHT = re.compile(r"\s*<think>(.*?)</think>\s*", re.DOTALL)


def read(documents: list[Document]) -> Reading | None:
    """A session for each record, or None if this is not ShareGPT."""
    records = listed(documents)
    if records and _is_turn(records[0]):  # Lists of turns, with no record around them.
        lists = [value for value, _ in documents]
        records = lists if all(isinstance(each, list) for each in lists) else [records]
    records = [{_KEYS[0]: each} if isinstance(each, list) else each for each in records]
    if not any(isinstance(record, dict) and _key(record) for record in records):
        return None
    return read_all(records, _conversation)


def _is_turn(value: Any) -> bool:
    return isinstance(value, dict) and "value" in value and role_name(value.get("from")) in _ROLES


def _key(record: Json) -> str | None:
    lists = (key for key in _KEYS if isinstance(record.get(key), list))
    return next((key for key in lists if any(map(_is_turn, record[key][:2]))), None)


def _conversation(record: Json, unread: list[str]) -> Found:
    key = _key(record) or next((key for key in _KEYS if key in record), _KEYS[0])
    turns = Turns("", now_utc())
    turns.say("system", Text(as_text(record.get("system") or record.get("system_prompt"))))
    for raw, path in each_of(record, key, "record", required=True):
        if turns.role == "tool" and _ROLES.get(role_name(raw.get("from"))) != "result":
            turns.answer_rest()  # One observation stood for several calls.
        _add(turns, raw, path)
    if turns.role == "tool":
        turns.answer_rest()
    # A preference pair has two replies. The rejected one is a branch that was left.
    replies = [name for name in ("rejected", "chosen") if _is_turn(record.get(name))]
    used = (key, "system", "system_prompt", "id", "title", *replies)
    rest = {name: value for name, value in record.items() if name not in used}
    log: list[SessionEntry] = [Custom("imported_request", rest, timestamp=turns.time)] if rest else []
    log += turns.messages()
    fork = len(log)
    for name in replies:
        reply = Turns(name, turns.time)
        _add(reply, record[name], f"record.{name}")
        log += reply.messages()
        if name == "rejected":
            log.append(Rewind(fork, timestamp=turns.time))
    found = conversation("sharegpt", log, record.get("id"), record.get("title"), None, None)
    return found._replace(key=None)  # Each data set counts its ids from the start.


def _add(turns: Turns, raw: Json, path: str) -> None:
    role = _ROLES.get(role_name(field(raw, "from", path, str)))
    if role is None:
        raise refusal(f"{path}.from", "a role such as human, gpt, function_call or observation", raw["from"])
    text = as_text(field(raw, "value", path, object))
    if role == "result":
        for result in _results(text, len(turns.waiting)):
            turns.result(None, None, [Text(result)])
        return
    if role != "call":
        turns.end_message()
    if role in ("user", "system"):
        turns.say("user" if role == "user" else "system", Text(text))
        return
    if thought := _THOUGHT.match(text):
        text = text[thought.end() :]
        if thought[1].strip():
            turns.say("assistant", Thinking(thought[1].strip()))
    pieces = _tagged(text, "tool_call")
    for index, piece in enumerate(pieces):
        is_tagged = index % 2 == 1
        if (is_tagged or role == "call") and (calls := _calls(piece)):
            for call in calls:
                turns.call(None, call["name"], call.get("arguments", call.get("parameters")))
        elif role == "call" and len(pieces) == 1:
            turns.call(None, "tool", piece)  # It is not JSON, so it has no name.
        else:
            turns.say("assistant", Text(f"<tool_call>{piece}</tool_call>" if is_tagged else piece))


def _results(text: str, calls: int) -> list[str]:
    """An observation, split if it has a tag or an item for each of several calls."""
    pieces = _tagged(text, "tool_response")
    if len(pieces) > 1 and not any(pieces[::2]):
        return pieces[1::2]
    if calls > 1 and isinstance(items := parse(text), list) and len(items) == calls:
        return [*map(as_text, items)]
    return re.split(r"\s*</tool_response>\s*<tool_response>\s*", text) if calls > 1 else [text]


def _tagged(text: str, tag: str) -> list[str]:
    """The text outside a tag and inside it, by turns."""
    pieces = re.split(f"</?{tag}>", text)
    is_paired = re.findall(f"<(/?){tag}>", text) == ["", "/"] * (len(pieces) // 2)
    return [piece.strip() for piece in pieces] if is_paired and len(pieces) > 1 else [text]


def _calls(text: str) -> list[Json]:
    calls = value if isinstance(value := parse(text), list) else [value]
    return (
        calls if all(isinstance(call, dict) and isinstance(call.get("name"), str) for call in calls) else []
    )
