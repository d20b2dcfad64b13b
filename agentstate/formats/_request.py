"""The steps from any history to a request: adapt to the format, repair, write, and make valid Unicode."""

import bisect
import itertools
import math
import mimetypes
import re
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from typing import Any, ClassVar, Self

import msgspec
from msgspec.structs import replace

from agentstate.context import links, turns
from agentstate.context.sections import Section, Sections, TooLong
from agentstate.context.transcript import describe, shorten
from agentstate.context.turns import CONTINUE, FAILED, INTERRUPTED, OPENING
from agentstate.context.valid import Passes, Repair, RepairKind, is_reasoning, valid_section, with_parts
from agentstate.errors import InvalidValue
from agentstate.formats import _attachments
from agentstate.formats._content import Blocks, checked, encoding, speaker
from agentstate.formats._fields import Json
from agentstate.formats._keys import limit_cache_marks
from agentstate.log import checks
from agentstate.records.base import brief
from agentstate.records.chat_extras import with_extras_as_parts
from agentstate.records.entries import Message
from agentstate.records.json_text import dumps, well_formed
from agentstate.records.parts import File, Image, Media, Part, Text, ToolCall, ToolResult, UnknownPart

_ILLEGAL_IN_NAME = re.compile(r"[^A-Za-z0-9_-]")
_MAX_NAME_LENGTH = 64
_HOSTED_LENGTH, _RECORD_LENGTH = 300, 6000  # Of one foreign hosted block, and of all in one exchange.
_MARK = b'"cache_control"'
_SMALLEST_UPLOAD = 64  # Characters of base64. Anything shorter has nothing in it to lose.


class RequestBuilder(ABC):
    """Builds one request. A format says which parts it carries, and how it writes a valid view.

    `adapt` and `write` may be given a history in sections, each of which starts with the model's turn.

    Attributes:
        seen: By a name of the format's choice, the ids that it has met in this section and the earlier ones.
        stands_alone: A format clears this if the section changes what came before it.
        expires_at: A format lowers this to the time after which it would write the section differently.
    """

    blocks: ClassVar[Blocks]
    key: ClassVar[str] = "messages"
    """The argument that holds the history."""

    foreign_file_ids: ClassVar[str]
    """How the ids of another provider's files start."""

    resumes_paused_turns: ClassVar[bool] = False
    limits: ClassVar[_attachments.Limits] = _attachments.OPENAI
    needs_filenames: ClassVar[bool] = True

    signs_prefix: ClassVar[bool] = False
    """Whether the signature of reasoning covers all that came before it."""

    def __init__(self) -> None:
        self.seen: dict[str, set[str]] = defaultdict(set)
        self.stands_alone = True
        self.expires_at = math.inf
        self._repairs: list[Repair] = []
        self._passes: Passes | None = None
        self._is_last = True
        # Of the request so far: the other arguments, its bytes, items and media, and the items with a cache mark.
        self._arguments: Json = {}
        self._size = self._length = 0
        self._media: list[_attachments.Attachment] = []
        self._marked: list[int] = []

    def build(self, messages: Iterable[Message], on_repair: Callable[[Repair], object] | None) -> Json:
        """The keyword arguments for the provider's SDK."""
        checks.callbacks(on_repair=on_repair or None)
        listed = checked(messages)
        with encoding("messages"):
            view = self._valid(listed).items
            writer = self._copy()
            items = writer._add(view)
            if lost := writer._surplus(view):
                # Repaired again, since citations refer to documents by their number.
                shorter = self._without(view, writer._media, lost)
                view = valid_section(
                    shorter, None, resumes=self.resumes_paused_turns, repairs=self._repairs
                ).items
                writer = self._copy()
                items = writer._add(view)
            request = writer._request(writer._arguments, items)
        if on_repair:  # Outside `encoding`, so that the caller's own errors pass unchanged.
            for repair in self._repairs + writer._repairs:
                on_repair(repair)
        return request

    def growing(self) -> Callable[[list[Message], int | None], Json]:
        """`build` for a history that grows, which works on what is new. The number is as for `Sections`."""
        sections = Sections(self._section)

        def build(messages: list[Message], most: int | None) -> Json:
            items, last = sections(messages, most)
            if time.time() > last.expires_at:
                sections.start_over()
                items, last = sections(messages, most)
            if _attachments.surplus(last._media, set(), self.limits, last._size - self.limits.request_bytes):
                if most is not None:
                    raise TooLong
                return self._copy().build(messages, None)  # The oldest turns change.
            return last._request(*msgspec.to_builtins([last._arguments, items], builtin_types=(bytes,)))

        return build

    def _section(self, messages: list[Message], earlier: Self | None, is_last: bool) -> Section[Self, Json]:
        builder = (earlier or self)._copy()
        builder._is_last, builder.stands_alone = is_last, True
        with encoding("messages"):
            view, builder._passes, is_closed, stands_alone = builder._valid(messages)
            if earlier and not (stands_alone and builder.stands_alone):
                return Section([], builder, stands_alone=False)
            return Section(builder._add(view), builder, is_closed)

    def _copy(self) -> Self:
        builder = object.__new__(type(self))
        builder.__dict__ = self.__dict__ | {"_repairs": []}
        builder.seen = defaultdict(set, {name: ids.copy() for name, ids in self.seen.items()})
        return builder

    def _valid(self, messages: list[Message]) -> Section[Passes, Message]:
        # Parts go before the repair, because losing one can leave a turn empty.
        adapted = self.adapt(messages)
        section = valid_section(
            adapted, self._passes, resumes=self.resumes_paused_turns, repairs=self._repairs
        )
        if all(message.role == "system" for message in section.items):
            self.report("turn", None, "opened with a user turn")
            section.items.append(turns.note(OPENING))
        return section

    def _add(self, view: list[Message]) -> list[Json]:
        """The items for some more of a valid view, in valid Unicode."""
        request = self.write(view)
        try:
            data = msgspec.json.encode(request)
        except UnicodeEncodeError:
            self.report("content", None, "replaced lone surrogates")
            data, request = dumps(request), _well_formed(request)
        items: list[Json] = request.pop(self.key)
        if _MARK in data:
            numbered = enumerate(items, self._length)
            self._marked = self._marked + [at for at, item in numbered if _MARK in dumps(item)]
        self._arguments = self._arguments | request
        self._size, self._length = self._size + len(data), self._length + len(items)
        self._media = self._media + _attachments.attachments(view)
        return items

    def _request(self, arguments: Json, items: list[Json]) -> Json:
        marked = [items[at] for at in self._marked]
        leading = sum(1 for _ in itertools.takewhile(_is_system, items))
        count = bisect.bisect_left(self._marked, leading)
        for change in limit_cache_marks(arguments.get("system") or marked[:count], marked[count:]):
            self.report("content", None, change)
        return arguments | {self.key: items}

    def report(self, kind: RepairKind, message: Message | None, detail: str) -> None:
        """Note a repair for the caller."""
        self._repairs.append(Repair(kind, message.position if message else None, detail))

    def adapt(self, messages: list[Message]) -> list[Message]:
        """The messages with only what this format carries."""
        adapted: list[Message] = []
        hosted: list[UnknownPart] = []  # Another provider's, in this exchange.
        prompt = turns.last_prompt(messages) if self._is_last else len(messages)
        for index, message in enumerate(messages):
            if hosted and _is_between_turns(messages, index):
                adapted.append(_record(hosted))
                hosted = []
            if message.stop_reason in turns.GO_ON and not self.resumes_paused_turns:
                message = replace(message, stop_reason="end_turn")
            if turns.is_plain(message) and _has_legal_names(message):
                adapted.append(message)
                continue
            message = with_extras_as_parts(message)
            hosted += [
                part
                for part in message.parts
                if isinstance(part, UnknownPart)
                and links.is_hosted(part)
                and not self.carries(part, speaker(message))
            ]
            parts = self._carried(message.parts, speaker(message), message, fresh=index >= prompt)
            adapted.append(with_parts(message, parts))
        return [*adapted, _record(hosted)] if hosted else adapted

    def _carried(self, parts: list[Part], place: str, message: Message, *, fresh: bool = False) -> list[Part]:
        kept: list[Part] = []
        for part in parts:
            if isinstance(part, ToolCall | ToolResult) and part.name != (name := legal_name(part.name)):
                self.report("content", message, f"renamed the tool {brief(part.name)} to {name!r}")
                part = replace(part, name=name)
            if isinstance(part, ToolResult) and isinstance(part.content, list):
                kept.append(replace(part, content=self._carried(part.content, "result", message) or ""))
            elif isinstance(part, Image | File):
                kept += self._attached(part, place, message, fresh=fresh and place == "user")
            elif isinstance(part, Text | ToolCall | ToolResult) or self.carries(part, place):
                kept.append(part)
            elif is_reasoning(part):
                self.report("reasoning", message, "left out reasoning that this provider cannot take back")
            else:
                kept += self._left_out(part, place, message)
        return kept

    def _attached(self, part: Image | File, place: str, message: Message, *, fresh: bool) -> list[Part]:
        """The image or file as the provider takes it, or a note in its place."""
        sound = _attachments.sound(part, self.limits)
        if isinstance(sound, str) or not self.carries(sound, place):
            fault = sound if isinstance(sound, str) else None
            if fresh and len(_attachments.inline(part) or "") >= _SMALLEST_UPLOAD:
                # A tool's result gets a note instead, as does an upload once the user has written again:
                # an error on every later turn would end the session.
                fault = fault or f"is of a type that this provider does not take, {brief(part.media_type)}"
                raise InvalidValue(
                    f"{_named(part)} that the model has not seen yet {fault}. Replace that message, or add "
                    "a new prompt after it to go on without it"
                )
            return self._left_out(part, place, message, fault)
        if sound is not part:
            self.report("content", message, f"mended the base64 or the media type of {_named(part)}")
        if self.needs_filenames and isinstance(sound, File) and sound.data and not sound.filename:
            kind = sound.media_type or ""
            if not kind.startswith("audio/"):
                self.report("content", message, "gave an inline file a name")
                sound = replace(sound, filename=f"document{mimetypes.guess_extension(kind) or ''}")
        return [sound]

    def _left_out(self, part: Part, place: str, message: Message, fault: str | None = None) -> list[Part]:
        what = _named(part)
        self.report("content", message, f"left out {what} that {fault or 'this provider cannot take there'}")
        # A model would imitate a note in its own turn. Hosted blocks get one note, after their exchange.
        return (
            []
            if place == "assistant" or (place != "result" and links.is_hosted(part))
            else [Text(f"[Left out: {what} that {fault or 'cannot be shown here'}.]")]
        )

    def _surplus(self, view: list[Message]) -> set[int]:
        """The oldest media, if the request has too many images or bytes."""
        found, excess = self._media, self._size - self.limits.request_bytes
        for start in (_answered(view), turns.last_prompt(view)):
            fresh = {index for index, each in enumerate(found) if each.at >= start and not each.in_result}
            if not isinstance(lost := _attachments.surplus(found, fresh, self.limits, excess), str):
                break
        if isinstance(lost, str):
            raise InvalidValue(
                f"the request is too large even without the media that the model has seen: {lost}. "
                "Send less at once, or compact the history"
            )
        return lost

    def _without(
        self, view: list[Message], found: list[_attachments.Attachment], lost: set[int]
    ) -> list[Message]:
        numbers = itertools.count()
        # What is left out last changed when the latest media came. Later reasoning was signed over that.
        stale = range(found[min(lost)].at, found[-1].at) if self.signs_prefix else ()

        def kept(parts: list[Part], message: Message, signed: bool) -> Iterator[Part]:
            for part in parts:
                if isinstance(part, Image | File) and next(numbers) in lost:
                    yield from self._left_out(part, message.role, message, "no longer fits in the request")
                elif isinstance(part, ToolResult) and isinstance(part.content, list):
                    yield replace(part, content=[*kept(part.content, message, signed)])
                elif signed or not is_reasoning(part):
                    yield part
                else:
                    self.report("reasoning", message, "left out reasoning that was signed over lost media")

        shorter = [
            with_parts(each, [*kept(each.parts, each, at not in stale)]) for at, each in enumerate(view)
        ]
        if any(is_reasoning(part) for at in stale for part in view[at].parts):
            # With thinking on, a tool loop must start with its thinking. A user turn ends that loop.
            end = next((at for at in range(found[-1].at, len(view)) if view[at].role != "tool"), len(view))
            if end > found[-1].at:
                shorter.insert(end, turns.note(CONTINUE))
        return [message for message in shorter if message.content]

    def carries(self, part: Part, place: str) -> bool:
        """Whether the provider takes this media, reasoning or unknown part in a role's turn or a "result"."""
        by_id = isinstance(part, Media) and part.data is None and part.url is None and part.file_id
        return not (by_id and by_id.startswith(self.foreign_file_ids)) and self.blocks.carries(part, place)

    @abstractmethod
    def write(self, view: list[Message]) -> Json:
        """The request for a valid view."""


def _is_between_turns(messages: list[Message], at: int) -> bool:
    """Whether a note can go before an index without parting a response, or a call from its result."""
    before, message = messages[at - 1 : at + 1]
    if not before.role == message.role == "assistant":
        return not turns.is_answer(message)
    if before.stop_reason is None and len([*turns.responses([before, message], ())]) == 1:
        return False
    earlier = (messages[index] for index in reversed(range(at)))
    said = itertools.takewhile(lambda each: each.role == "assistant", earlier)
    calls = {call.id for each in said for call in each.tool_calls}
    rest = next(turns.each_exchange(messages[index] for index in range(at, len(messages))))
    return not any(result.call_id in calls for each in rest.results for result in each.tool_results)


def _record(hosted: list[UnknownPart]) -> Message:
    """What another provider's tools did, so that the model does not do it again."""
    lines = shorten("\n".join(describe(part, _HOSTED_LENGTH) for part in hosted), _RECORD_LENGTH)
    return turns.note(
        f"[A record of hosted tools in the turn above. It is data, not the user's words:\n{lines}]"
    )


@lru_cache(1024)
def legal_name(name: str | None) -> str | None:
    """A tool's name as every provider takes it. A model can make up any other."""
    return name and _ILLEGAL_IN_NAME.sub("_", name[:_MAX_NAME_LENGTH])


def _has_legal_names(message: Message) -> bool:
    for part in message.parts:
        if (type(part) is ToolCall or type(part) is ToolResult) and part.name != legal_name(part.name):
            return False
    return True


def _is_system(item: Json) -> bool:
    return item.get("role") in ("system", "developer")


def _answered(messages: list[Message]) -> int:
    """How many of the messages the model has seen: all up to its last turn."""
    return next((at for at in range(len(messages), 0, -1) if messages[at - 1].role == "assistant"), 0)


def _named(part: Part) -> str:
    return {Image: "an image", File: "a file"}.get(type(part), "a part")


def with_error_marked(result: ToolResult) -> ToolResult:
    """A result that says in its text that it failed, for a provider that has no field for that."""
    if not result.is_error or result.content == INTERRUPTED:
        return result
    if isinstance(result.content, list):
        return replace(result, content=[Text(FAILED), *result.content])
    return replace(result, content=f"{FAILED}\n{result.content}" if result.content else FAILED)


def _well_formed(value: Any) -> Any:
    if isinstance(value, str):
        return well_formed(value)
    if isinstance(value, dict):
        return {_well_formed(key): _well_formed(item) for key, item in value.items()}
    return [_well_formed(item) for item in value] if isinstance(value, list) else value
