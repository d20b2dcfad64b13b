"""What the Responses API asks of a request, beyond a valid view."""

from msgspec.structs import replace

from agentstate.context.valid import is_reasoning, with_parts
from agentstate.formats._arguments import sendable
from agentstate.formats._content import is_refusal, without_none
from agentstate.formats._reading import Json
from agentstate.formats._request import RequestBuilder, with_error_marked
from agentstate.formats._responses_items import CALLS, RESIDUE, call_id_key
from agentstate.records.entries import Message
from agentstate.records.json_text import well_formed
from agentstate.records.parts import File, Image, Part, Text, Thinking, ToolCall, ToolResult, UnknownPart

_TEXT_OUTPUTS = ("local_shell_call_output", "apply_patch_call_output")


class ResponsesRequest(RequestBuilder):
    """Builds the `input` of one request."""

    foreign_file_ids = "file_"

    def carries(self, part: Part, place: str) -> bool:
        """Reasoning has to stand by itself, since the server may not have stored it."""
        if isinstance(part, Thinking):
            item_id = _item_id(part)
            return bool(part.signature and item_id and item_id == well_formed(item_id))
        if isinstance(part, UnknownPart) and RESIDUE.of(part).get("item"):
            return place in ("user", "assistant")
        if isinstance(part, UnknownPart) and place == "assistant" and not is_refusal(part):
            return False
        is_audio = isinstance(part, File) and (part.media_type or "").startswith("audio/")
        return not is_audio and super().carries(part, place)

    def adapt(self, messages: list[Message]) -> list[Message]:
        """Also leaves out the items that cannot do without their id, where that id cannot be sent."""
        messages = super().adapt(messages)
        seen: set[str] = set()
        for index, message in enumerate(messages):
            next_is_lost = any(map(_is_blank_reply, messages[index + 1 : index + 2]))
            seen.add(well_formed(_item_id(message)))
            kept = []
            for part in message.parts:
                item_id = well_formed(_item_id(part))
                if item_id and item_id in seen and isinstance(part, Thinking | UnknownPart):
                    self.report("content", message, f"left out a second copy of the item {item_id!r}")
                elif next_is_lost and is_reasoning(part) and part is message.parts[-1]:
                    self.report("reasoning", message, "left out reasoning that led to an empty message")
                else:
                    kept.append(part)
                seen.add(item_id)
            messages[index] = with_parts(message, kept)
        return messages

    def write(self, view: list[Message]) -> Json:
        """The request, with server ids only on items that follow their reasoning."""
        items: list[Json] = []
        seen: set[str] = set()
        reasoned = False
        for message in _with_matching_outputs(view):
            by_model = message.role == "assistant"
            reasoned = reasoned and by_model
            for written in self.encode([message]):
                item = _finished(written)
                kind = item.get("type")
                reasoned = reasoned or kind == "reasoning"
                # The `id` of a local shell's output is its call's.
                if "id" in item and not (kind == "local_shell_call_output" and "call_id" not in item):
                    item_id = well_formed(str(item["id"]))
                    needs_reasoning = by_model and ("role" in item or kind in CALLS)
                    if not item_id or item_id in seen or (needs_reasoning and not reasoned):
                        del item["id"]
                    seen.add(item_id)
                if item.get("role") == "assistant" and "id" not in item:
                    item = _as_input_message(item)
                if item != written:
                    self.report("content", message, "left out or mended fields that a request cannot have")
                items.append(item)
        return {"input": items}


def _item_id(record: Message | Part) -> str:
    hints = RESIDUE.of(record)
    fields = record.data if isinstance(record, UnknownPart) and hints.get("item") else hints.get("add", {})
    return str(fields.get("id") or "")


def _is_blank_reply(message: Message) -> bool:
    blank = all(isinstance(part, Text) and not part.text.strip() for part in message.parts)
    return blank and message.role == "assistant" and bool(_item_id(message))


def _with_matching_outputs(view: list[Message]) -> list[Message]:
    """Each kind of call has its own kind of output, which a result from elsewhere does not know."""
    results = {result.call_id: result for message in view for result in message.tool_results}
    kinds: dict[str, str] = {}

    def matched(part: Part) -> Part:
        if isinstance(part, ToolCall):
            kind = RESIDUE.of(part).get("kind", "function_call")
            if kind == "computer_call" and not any(
                isinstance(each, Image) for each in results[part.id].parts
            ):
                # Its output could only be a screenshot.
                kind, part = "function_call", replace(part, extra=None)
            kinds[part.id] = f"{kind}_output"
        elif isinstance(part, ToolResult):
            return _as_output(part, kinds[part.call_id])
        return part

    return [with_parts(message, [matched(part) for part in message.parts]) for message in view]


def _as_output(result: ToolResult, kind: str) -> ToolResult:
    if RESIDUE.of(result).get("kind", "function_call_output") != kind:
        result = RESIDUE.note(replace(result, extra=None), kind=kind, id_key=call_id_key(kind))
    if kind != "apply_patch_call_output":  # That one has a status.
        result = with_error_marked(result)
    return replace(result, content=result.text) if kind in _TEXT_OUTPUTS else result


def _finished(written: Json) -> Json:
    item = without_none(**written)
    match item.get("type"):
        case "reasoning":
            item.pop("content", None)
            item.setdefault("summary", [])
        case "function_call":
            item["arguments"] = sendable(item.get("arguments"))
        case "function_call_output" | "custom_tool_call_output" | "local_shell_call_output":
            item.setdefault("output", "")
    return item


def _as_input_message(item: Json) -> Json:
    """Output blocks and a status belong to an item with a server's id."""
    content = item["content"]
    if isinstance(content, list):
        content = "\n".join(block["refusal" if block["type"] == "refusal" else "text"] for block in content)
    return {key: value for key, value in item.items() if key != "status"} | {"content": content}
