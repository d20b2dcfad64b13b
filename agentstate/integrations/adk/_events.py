"""ADK's events as entries, and what they say of its calls. An event is a message if the model gets its content."""

import contextlib
from datetime import UTC, datetime
from typing import Any

from google.adk.events import Event, EventActions
from google.adk.sessions import Session
from google.genai import types
from pydantic_core import to_jsonable_python

from agentstate.errors import FormatError
from agentstate.formats import gemini
from agentstate.records.base import OWN_PREFIX
from agentstate.records.entries import Custom, Message, SessionEntry
from agentstate.records.json_text import dumps, loads
from agentstate.records.parts import ToolCall

NAME = f"{OWN_PREFIX}adk"
_REQUEST = "adk_request_"  # How the calls begin with which ADK asks the application for something.
CONFIRMATION = f"{_REQUEST}confirmation"
_EMPTY = {name for name, each in EventActions.model_fields.items() if each.default_factory is dict}
Json = dict[str, Any]


def entry_of(event: Event) -> SessionEntry:
    """The entry from which `event_of` gives an event back, less its `temp:` state."""
    actions = event.actions.model_copy(update={"state_delta": lasting(event.actions.state_delta)})
    fields = loads(event.model_copy(update={"actions": actions}).model_dump_json(exclude_none=True).encode())
    fields["actions"] = {key: each for key, each in fields["actions"].items() if each or key not in _EMPTY}
    with contextlib.suppress(FormatError, KeyError, ValueError, OverflowError):  # Any other stays whole.
        content = fields["content"]
        waiting = {*actions.requested_tool_confirmations, *actions.requested_auth_configs}
        parts = [part for part in content["parts"] if _is_for_the_model(part, waiting)]
        [message] = gemini.decode(content | {"parts": parts})
        if message.parts and not actions.rewind_before_invocation_id:
            if usage := fields.get("usage_metadata"):
                message.usage = gemini.decode({"candidates": [], "usage_metadata": usage})[0].usage
            message.model = event.model_version
            message.timestamp = datetime.fromtimestamp(event.timestamp, UTC)
            if gemini.encode([message]) == [content]:
                del fields["content"]
            message.extra = (message.extra or {}) | {"adk": fields}
            return message
    return Custom(NAME, fields)


def _is_for_the_model(part: Json, waiting: set[str]) -> bool:
    """ADK's own requests are not, nor is the error that stands in for the result of a call that is `waiting`."""
    call = part.get("function_call") or part.get("function_response") or {}
    return not call.get("name", "").startswith(_REQUEST) and call.get("id") not in waiting


def lasting(state: Json) -> Json:
    """State without what must never be stored."""
    return {key: value for key, value in state.items() if not key.startswith("temp:")}


def fields_of(entry: SessionEntry) -> Json:
    """An event, perhaps without its content. A message that the application appended is an event too."""
    if isinstance(entry, Message):
        author = "model" if entry.role == "assistant" else "user"
        own = {"id": f"at-{entry.position}", "author": author, "timestamp": entry.timestamp.timestamp()}
        return dict((entry.extra or {}).get("adk", own))
    assert isinstance(entry, Custom)
    return dict(entry.data)


def event_of(entry: SessionEntry) -> Event:
    """The event that an entry holds."""
    contents = gemini.encode([entry]) if isinstance(entry, Message) else []
    return Event.model_validate_json(dumps(({"content": contents[0]} if contents else {}) | fields_of(entry)))


def is_rewind(entry: SessionEntry) -> bool:
    """Whether an entry holds one of ADK's rewinds."""
    fields = entry.data if isinstance(entry, Custom) else {}
    return "rewind_before_invocation_id" in fields.get("actions", ())


def as_json(value: object) -> Any:
    """A tool's arguments or result as a JSON value."""
    return to_jsonable_python(value, fallback=str, bytes_mode="base64", inf_nan_mode="strings")


def to_confirm(asked: types.FunctionCall) -> ToolCall | None:
    """The call for which `asked` wants a confirmation, if it is such a request."""
    call = (asked.args or {}).get("originalFunctionCall") if asked.name == CONFIRMATION else None
    return ToolCall(call["id"], call["name"], as_json(call.get("args") or {})) if call else None


def open_confirmations(session: Session) -> dict[str | None, ToolCall]:
    """By the id of each unanswered request of the last invocation, the call that it is about."""
    events = [each for each in session.events if each.invocation_id == session.events[-1].invocation_id]
    answered = {each.id for event in events for each in event.get_function_responses()}
    asked = (each for event in events for each in event.get_function_calls() if each.id not in answered)
    return {each.id: call for each in asked if (call := to_confirm(each))}


def scope_of(session: Session, call_id: str) -> str:
    """The id of the latest event that made a call, since some models use a call's id again."""
    made = (
        each for each in reversed(session.events) if any(c.id == call_id for c in each.get_function_calls())
    )
    return next((each.id for each in made), "")


def answered_calls(session: Session) -> set[tuple[str, str]]:
    """The scope and id of each call that has a response, other than one which asks for a confirmation."""
    scopes: dict[str | None, str] = {}
    found = set()
    for event in session.events:
        scopes.update((call.id, event.id) for call in event.get_function_calls())
        for response in event.get_function_responses():
            if response.id and response.id not in event.actions.requested_tool_confirmations:
                found.add((scopes.get(response.id, ""), response.id))
    return found
