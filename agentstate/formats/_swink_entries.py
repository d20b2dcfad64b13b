"""The records of a Swink session file."""

from copy import deepcopy
from datetime import datetime

from agentstate.formats import _swink_messages as messages
from agentstate.formats._reading import Json, field, refusal
from agentstate.formats._swink_messages import RESIDUE, number
from agentstate.records.entries import (
    Compaction,
    Custom,
    Label,
    Message,
    ModelChange,
    SessionEntry,
    State,
    ThinkingLevelChange,
)

CUSTOM_MESSAGE = "swink.message:"
"""Before the name of a custom message, which Swink keeps apart from a custom entry."""

_SYSTEM = "agentstate.system"
_STATE = "agentstate.state:"
_INDEX = "swink_message_index"


def read(raw: Json, undated: datetime) -> SessionEntry:
    """The entry in a record. States and custom messages have no time, so they get `undated`."""
    if raw.get("_state") is True:
        return State(raw.get("data"), timestamp=undated)
    if raw.get("_custom") is True:
        return read_custom_message(raw, "record", undated)
    if "entry_type" not in raw:
        return messages.read(raw, "record")
    kind, data = field(raw, "entry_type", "record", str), field(raw, "data", "record", dict)
    if kind == "message":
        return RESIDUE.note(messages.read(data, "data"), tagged=True)
    entry = _read_tagged(kind, data, "data")
    entry.timestamp = messages.read_time(data, "data")
    return entry


def read_custom_message(raw: Json, path: str, timestamp: datetime) -> Custom:
    """An object with a `type` and its `data`."""
    return Custom(CUSTOM_MESSAGE + field(raw, "type", path, str), raw.get("data"), timestamp=timestamp)


def read_model(raw: Json, key: str, path: str) -> tuple[str, str, Json]:
    """The provider, the model and the other settings of a ModelSpec."""
    spec, at = field(raw, key, path, dict), f"{path}.{key}"
    rest = {name: value for name, value in spec.items() if name not in ("provider", "model_id")}
    return field(spec, "provider", at, str), field(spec, "model_id", at, str), rest


def label_index(label: Label) -> int | None:
    """The index of the labelled message, if the label came from Swink."""
    return (label._newer or {}).get(_INDEX)


def _read_tagged(kind: str, data: Json, path: str) -> SessionEntry:
    match kind:
        case "model_change":
            old_provider, old_model, old = read_model(data, "from", path)
            provider, model, new = read_model(data, "to", path)
            settings = {RESIDUE.format: {"from": old, "to": new}}
            return ModelChange(model, provider or None, old_model or None, old_provider or None, settings)
        case "thinking_level_change":
            return ThinkingLevelChange(field(data, "to", path, str), field(data, "from", path, str))
        case "compaction":  # Swink records the counts, and not which messages went.
            return Compaction(
                removed_count=number(data, "dropped_count", path),
                tokens_before=number(data, "tokens_before", path),
                tokens_after=number(data, "tokens_after", path),
            )
        case "label":
            return Label(field(data, "text", path, str), _newer={_INDEX: number(data, "message_index", path)})
        case "custom":
            name, value = field(data, "type_name", path, str), data.get("data")
            if name == _SYSTEM and isinstance(value, str):
                return Message.system(value)
            return State(value, name.removeprefix(_STATE)) if name.startswith(_STATE) else Custom(name, value)
    raise refusal("record.entry_type", "a type that Swink knows", kind)


def write(entry: SessionEntry, message_index: int | None) -> list[Json]:
    """The records of an entry. A run's journal and the like have none."""

    def tagged(kind: str, data: Json) -> list[Json]:
        stamp = messages.write_time(entry.timestamp)
        return [{"entry_type": kind, "data": deepcopy(data) | {"timestamp": stamp}}]

    match entry:
        case Message(role="system"):
            return tagged("custom", {"type_name": _SYSTEM, "data": entry.text})
        case Message() if RESIDUE.of(entry).get("tagged"):
            return [{"entry_type": "message", "data": each} for each in messages.write(entry)]
        case Message():
            return messages.write(entry)
        case ModelChange():
            own = {"to": {"provider_config": entry.settings}} if entry.settings else {}
            rest = (entry.settings or {}).get(RESIDUE.format, own)
            old = _write_model(entry.previous_provider, entry.previous_model, rest.get("from", {}))
            new = _write_model(entry.provider, entry.model, rest.get("to", {}))
            return tagged("model_change", {"from": old, "to": new})
        case ThinkingLevelChange():
            return tagged("thinking_level_change", {"from": entry.previous_level or "", "to": entry.level})
        case Compaction():
            tokens = {"tokens_before": entry.tokens_before, "tokens_after": entry.tokens_after}
            return tagged("compaction", {"dropped_count": entry.removed_count, **tokens})
        case Label():
            known = (label_index(entry), message_index, entry.target, 0)
            index = next(each for each in known if each is not None)
            return tagged("label", {"text": entry.text, "message_index": index})
        case State(key="default"):
            return [{"_state": True, "data": deepcopy(entry.data)}]
        case State():
            return tagged("custom", {"type_name": _STATE + entry.key, "data": entry.data})
        case Custom() if entry.name.startswith(CUSTOM_MESSAGE):
            name = entry.name.removeprefix(CUSTOM_MESSAGE)
            return [{"_custom": True, "data": deepcopy(entry.data), "type": name}]
        case Custom():
            return tagged("custom", {"type_name": entry.name, "data": entry.data})
    return []


def _write_model(provider: str | None, model: str | None, rest: Json) -> Json:
    return {"provider": provider or "", "model_id": model or "", "thinking_level": "off"} | rest
