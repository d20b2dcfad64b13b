"""Splitting a history into turns, and pairing each call with its result."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from agentstate.context.links import rule_of
from agentstate.records.base import EPOCH
from agentstate.records.entries import Message, response_id
from agentstate.records.parts import Text, ToolCall, ToolResult, UnknownPart

OPENING = "[The conversation starts here.]"
CONTINUE = "[Continue from where you left off.]"
COMPACTED = "[Earlier turns were compacted. Continue from where you left off.]"
CANCELLED = "[Your hosted tool calls that had no result yet were dropped. Make them again if you need them.]"
FAILED = "[The tool failed.]"
INTERRUPTED = (
    "[Interrupted: the outcome of this call is unknown. Check whether it took effect before repeating it.]"
)

GO_ON = ("pause_turn", "compaction")
"""The stop reasons of a turn that the model has yet to finish."""

NO_TIME = EPOCH
"""The timestamp of a synthetic message, so that two views of one log are equal."""


def note(text: str) -> Message:
    """A user turn that nobody typed."""
    return Message.user(text, timestamp=NO_TIME)


def last_prompt(messages: Sequence[Message]) -> int:
    """The index of the last message, or of the first of the uploads without words that lead up to it."""
    start = len(messages) - 1
    while start > 0 and messages[start - 1].role == "user" and not messages[start - 1].text:
        start -= 1
    return start


TWIN = "twin"
"""The key in a result's `extra` for how many calls with the same id came before its own in that turn."""


@dataclass(slots=True)
class Exchange:
    """One message from the user or system, or consecutive assistant messages with the results that follow.

    A history can be cut between any two exchanges without parting a call from its result or its reasoning.
    """

    said: list[Message]
    results: list[Message]

    @property
    def messages(self) -> list[Message]:
        """All of them, in order."""
        return self.said + self.results


def is_answer(message: Message) -> bool:
    """Whether a message answers the model's turn, with a result or an approval."""
    if message.role == "assistant" or isinstance(message.content, str):
        return False
    for part in message.content:  # noqa: SIM110 (a generator takes several times as long)
        if isinstance(part, ToolResult) or rule_of(part).closes:
            return True
    return False


def is_plain(message: Message) -> bool:
    """Whether a message has only text, the model's calls or results in text, and nothing that a format kept.

    Most are so. No repair changes one by itself, and every provider takes it as its format writes it.
    """
    # `type` is several times as quick as `isinstance` is with a struct. A subclass only takes the longer way.
    content = message.content
    if message.extra or not content:
        return False
    if type(content) is not list:
        return type(content) is str and not content.isspace()
    for part in content:
        if type(part) is Text:
            fits = part.text and not part.text.isspace()
        elif type(part) is ToolCall:
            fits = message.role == "assistant" and part.name and part.invalid_arguments is None
        else:
            fits = type(part) is ToolResult and message.role == "tool" and type(part.content) is str
        if not fits or part.extra:
            return False
    return True


def exchanges(messages: Iterable[Message]) -> list[Exchange]:
    """Every message, in order, in exactly one exchange."""
    return [*each_exchange(messages)]


def each_exchange(messages: Iterable[Message]) -> Iterator[Exchange]:
    """`exchanges`, one at a time: a long list of them sets off full garbage collections."""
    said: list[Message] = []
    results: list[Message] = []
    after_model = False
    for message in messages:
        by_model = message.role == "assistant"
        is_result = not by_model and is_answer(message)
        if not (after_model and (is_result or (by_model and not results))):
            if said or results:
                yield Exchange(said, results)
            said, results, after_model = [], [], by_model
        (results if is_result else said).append(message)
    if said or results:
        yield Exchange(said, results)


def pair(said: list[Message], results: list[ToolResult]) -> dict[int, int]:
    """For the number of each answered call among the messages, the index of its result.

    Calls that share an id take its results in order, unless these say which is theirs. If there are too few,
    the latest message has the first claim, since the earlier ones were cut short.
    """
    waiting: dict[str, list[int]] = defaultdict(list)
    for index, result in enumerate(results):
        waiting[result.call_id].append(index)
    claims: dict[str, list[int]] = defaultdict(list)
    number = sum(len(message.tool_calls) for message in said)
    for message in reversed(said):
        number -= len(calls := message.tool_calls)
        for offset, call in enumerate(calls):
            claims[call.id].append(number + offset)
    answers: dict[int, int] = {}
    for call_id, numbers in claims.items():
        indexes = waiting[call_id]
        twins = [(results[index].extra or {}).get(TWIN, 0) for index in indexes]
        if any(twins) and all(isinstance(twin, int) and twin in range(len(numbers)) for twin in twins):
            numbers.sort()
            answers.update((numbers[twin], index) for twin, index in zip(twins, indexes, strict=True))
        else:
            answers.update(zip(sorted(numbers[: len(indexes)]), indexes, strict=False))
    return answers


def responses(said: list[Message], answered: Iterable[int]) -> Iterator[list[Message]]:
    """Consecutive assistant messages, split where the model was asked again.

    Some formats give each part of a response a message of its own, so this has to go by signs.
    """
    first_answered = min(answered, default=None)
    response: list[Message] = []
    calls = earlier_calls = 0
    for message in said:
        awaits_result = first_answered is not None and first_answered < calls
        if response and not awaits_result and _is_new(response[-1], message, calls > earlier_calls):
            yield response
            response, earlier_calls = [], calls
        response.append(message)
        calls += len(message.tool_calls)
    if response:
        yield response


def _is_new(before: Message, message: Message, after_calls: bool) -> bool:
    if (id := response_id(before)) and id == response_id(message):
        return False
    if before.stop_reason is not None:
        return before.stop_reason not in GO_ON or after_calls
    if _is_responses_item(before) and _is_responses_item(message):
        return False
    if after_calls:
        return True
    has_spoken = any(isinstance(part, Text | UnknownPart) for part in before.parts)
    return has_spoken and not all(isinstance(part, ToolCall) for part in message.parts)


def _is_responses_item(message: Message) -> bool:
    return any("openai_responses" in (record.extra or ()) for record in (message, *message.parts))
