"""What the index page keeps of each session, within a bound on its size."""

from dataclasses import dataclass, field

from agentstate.records.entries import Message
from agentstate.records.parts import Text
from agentstate.runs.report import Report

MOST_CHARACTERS = 8_000_000


@dataclass
class Digest:
    """One session.

    Attributes:
        lines: A line for each message. Once it `is_condensed`, the later ones have given way to a line of their
            distinct words, each after a tab. It `is_cut` if even those did not fit.
        places: The position of each line's message, as far as lines are messages.
    """

    report: Report = field(default_factory=Report)
    count: str = ""
    lines: list[str] = field(default_factory=list)
    places: list[int | None] = field(default_factory=list)
    size: int = 0
    is_condensed: bool = False
    is_cut: bool = False

    def add(self, message: Message) -> None:
        """Keep what a user or the model said."""
        texts = (part.text for part in message.parts if isinstance(part, Text))
        if message.role in ("user", "assistant") and not self.is_cut:
            if line := " ".join(word for text in texts for word in text.split()):
                self.lines.append(line)
                self.places += [] if self.is_condensed else [message.position]
                self.size += len(line) + 1
            if self.size > 2 * MOST_CHARACTERS:
                self.shrink(MOST_CHARACTERS)

    def shrink(self, most: int) -> None:
        """Fit in `most` characters."""
        if self.size <= most:
            return
        text = "\n".join(self.lines)
        split = max(text.rfind(" ", 0, most // 4), 0)
        words = "\t" + "\t".join(dict.fromkeys(text[split:].lower().split()))
        self.lines = [text[:split], words[: most - split]]
        del self.places[self.lines[0].count("\n") + 1 :]
        self.size = sum(map(len, self.lines))
        self.is_condensed, self.is_cut = True, self.is_cut or len(words) > most - split


class Digests:
    """The digests by session id. When they outgrow the bound, the longest shrink first."""

    def __init__(self) -> None:
        self.by_id: dict[str, Digest] = {}
        self._size, self._most_each = 0, MOST_CHARACTERS

    def add(self, id: str, digest: Digest) -> None:
        """Take in a finished digest."""
        digest.shrink(self._most_each)
        self.by_id[id] = digest
        self._size += digest.size
        while self._size > MOST_CHARACTERS:
            self._most_each = self._most_each * 3 // 4
            for each in self.by_id.values():
                each.shrink(self._most_each)
            self._size = sum(each.size for each in self.by_id.values())
