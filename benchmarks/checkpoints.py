"""The disk that turns take with a checkpoint each, over the same turns without. A turn is two messages."""

import argparse
import asyncio
import itertools
from collections.abc import Sequence

import agentstate
from agentstate import Message
from benchmarks.measuring import BACKENDS, disk_bytes, scratch

_WAYS = ("none", "in the turn's write", "in its own write")


def main(argv: Sequence[str]) -> None:
    """Run the suite and print its table."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks checkpoints", description=__doc__)
    parser.add_argument("--turns", type=int, default=1000)
    parser.add_argument("--sizes", type=int, nargs="+", default=[1024, 200], help="bytes of text a message")
    options = parser.parse_args(argv)
    for (backend, name), size in itertools.product(BACKENDS.items(), options.sizes):
        without, *others = (asyncio.run(_disk(name, options.turns, size, way)) for way in _WAYS)
        for way, used in zip(_WAYS[1:], others, strict=True):
            print(f"{backend:7}{size:5} B  {way:20}{used:10,} B /{without:10,} B{used / without:6.2f}x")


async def _disk(name: str, turns: int, size: int, way: str) -> int:
    """The bytes of all files once the store is closed. Syncing changes no size, so it is off."""
    with scratch() as folder:
        async with agentstate.connect(folder / name, fsync=False) as store:
            session = store.session("s")
            for number in range(turns):
                turn = [Message.user("q" * size), Message.assistant("a" * size)]
                if way == "in the turn's write":
                    await session.checkpoint(f"turn-{number}", *turn)
                else:
                    await session.append(*turn)
                if way == "in its own write":
                    await session.checkpoint(f"turn-{number}")
        return disk_bytes(folder)
