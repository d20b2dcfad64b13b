"""Turns a tree of messages into a log, in which a `Rewind` leads from one branch to another."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Mapping
from datetime import datetime
from typing import NamedTuple

from agentstate.errors import FormatError
from agentstate.formats._fields import Json
from agentstate.records.entries import Message, Rewind, SessionEntry


class Node(NamedTuple):
    """A message of a tree as its source has it. A parent that the tree lacks makes it a root."""

    parent: str | None
    time: datetime | None
    is_prompt: bool
    raw: Json


Step = tuple[str, Json, datetime]
"""A node's id, its message, and its time or else that of the node before."""


def as_log(
    nodes: Mapping[str, Node],
    tip: str | None,
    start: datetime,
    read: Callable[[list[Step], Message | None], list[Message]],
) -> list[SessionEntry]:
    """Every branch, with the one that ends at `tip` live, or else the newest.

    `read` gets a prompt, or the nodes of a reply up to any fork, and the message that they follow. Turns are
    logged in the order of their times, so a tree that has grown gives the same entries first.
    """
    children: dict[str | None, list[str]] = defaultdict(list)
    for id, node in nodes.items():
        children[node.parent if node.parent in nodes else None].append(id)
    log: list[SessionEntry] = []
    # Each ends with the length of the log at its parent.
    ready: list[tuple[datetime, int, int, str, int]] = []
    live = tip_end = None
    visited = 0

    def offer(parent: str | None, time: datetime, end: int) -> None:
        for order, id in enumerate(children[parent]):  # Among equal times, the branch at hand goes on.
            heapq.heappush(ready, (nodes[id].time or time, -visited, order, id, end))

    def rewind(to: int) -> None:
        if to != len(log):
            log.append(Rewind(to, timestamp=log[-1].timestamp))

    offer(None, start, 0)
    while ready:
        time, _, _, id, end = heapq.heappop(ready)
        steps = [(id, nodes[id].raw, time)]
        while id != tip and len(children[id]) == 1:
            child = nodes[children[id][0]]
            if nodes[id].is_prompt or child.is_prompt:
                break
            id, time = children[id][0], child.time or time
            steps.append((id, child.raw, time))
        visited += len(steps)
        before = log[end - 1] if end else None
        if messages := read(steps, before if isinstance(before, Message) else None):
            rewind(end)
            log += messages
            end = len(log)
        live, tip_end = end, end if id == tip else tip_end
        offer(id, time, end)
    if visited < len(nodes):
        raise FormatError("some of its messages are their own ancestors")
    rewind((live or 0) if tip_end is None else tip_end)
    return log
