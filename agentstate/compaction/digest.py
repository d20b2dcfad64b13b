"""The turn that stands for what was compacted: a heading, a summary and exact facts."""

import re
from collections import defaultdict
from typing import Any, NamedTuple, Self

import msgspec

from agentstate.compaction.facts import Fact, Kind

_SECTIONS: dict[Kind, str] = {
    "task": "Task:",
    "rule": "The user's constraints:",
    "user": "The user said:",
    "assistant": "The assistant said:",
    "call": "Tools called:",
    "error": "Errors:",
    "file": "Files:",
    "value": "Values seen:",
}
_KINDS = {title: kind for kind, title in _SECTIONS.items()}
_HEADING = re.compile(r"\[(?:Summary of positions \d+ to \d+|Facts from shortened messages)\]")
_NO_KEY = "other"
_REREAD_WEIGHTS: dict[Kind, float] = {"task": 100, "user": 2.5, "assistant": 1.2, "call": 3, "file": 6}


class Digest(NamedTuple):
    """What one compaction hands to the next: a written summary, if there is one, and facts, oldest first."""

    summary: str
    facts: list[Fact]

    def to_memory(self) -> dict[str, Any]:
        """As JSON, for `Compaction.memory`."""
        return {"summary": self.summary, "facts": [list(fact) for fact in self.facts]}

    @classmethod
    def of(cls, memory: object, text: str) -> Self:
        """From an earlier compaction's memory, or from its text if it has no memory that can be read."""
        try:
            fields = msgspec.convert(memory, dict[str, Any])
            summary, facts = msgspec.convert(
                [fields.get("summary"), fields.get("facts")], tuple[str, list[Fact]]
            )
        except msgspec.ValidationError:
            return cls(*_parse(text))
        return cls(summary, facts)

    def render(self, start: int, end: int) -> str:
        """The text that the model reads."""
        lines = [
            f"[Summary of positions {start} to {end - 1}]"
            if start < end
            else "[Facts from shortened messages]"
        ]
        if self.summary:
            lines.append(self.summary)
        for kind, title in _SECTIONS.items():
            if facts := [fact for fact in self.facts if fact.kind == kind]:
                lines += [title, *_lines(kind, facts)]
        return "\n".join(lines)


def is_digest(text: str) -> bool:
    """Whether `Digest.render` wrote a text."""
    return _HEADING.match(text) is not None


def _lines(kind: Kind, facts: list[Fact]) -> list[str]:
    if kind not in ("file", "value"):
        return [f"- {fact.text}" for fact in facts]
    by_key = defaultdict(list)
    for fact in facts:
        by_key[fact.key or _NO_KEY].append(fact.text)
    return [f"- {key}: {', '.join(texts)}" for key, texts in by_key.items()]


def _parse(text: str) -> tuple[str, list[Fact]]:
    summary: list[str] = []
    facts: list[Fact] = []
    kind: Kind | None = None
    for line in text.split("\n")[is_digest(text) :]:
        if line in _KINDS and is_digest(text):
            kind = _KINDS[line]
        elif kind is None or not line.startswith("- "):
            summary.append(line)
        elif kind in ("file", "value"):
            key, _, texts = line[2:].partition(": ")
            weight = _REREAD_WEIGHTS.get(kind, 5)
            facts += [Fact(kind, "" if key == _NO_KEY else key, each, weight) for each in texts.split(", ")]
        else:
            facts.append(Fact(kind, "", line[2:], _REREAD_WEIGHTS.get(kind, 4)))
    return "\n".join(summary), facts
