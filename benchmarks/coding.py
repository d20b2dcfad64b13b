"""A generated coding session, with huge results and aborted turns."""

import random

from agentstate.records.entries import Message
from agentstate.records.parts import ToolCall

TASK = "Move the billing service to the new ledger API. Never edit anything under vendor/."
_WORDS = ["ledger", "invoice", "refund", "tax", "export", "account", "audit", "rate", "batch", "queue"]


def coding_session(length: int, seed: int = 0) -> list[Message]:
    """About `length` messages. Calls go back to paths, failed tests, builds and tickets from any earlier time."""
    rng = random.Random(seed)
    messages = [Message.user(TASK)]
    paths, tests, builds, tickets = ["src/main.py"], ["tests/test_main.py"], ["b-000000"], ["BILL-1"]

    def name() -> str:
        return f"{rng.choice(_WORDS)}_{rng.choice(_WORDS)}_{rng.randrange(1000)}"

    def filler(pattern: str) -> str:
        size = 100_000 if rng.random() < 0.2 else 2000
        return "".join(pattern.format(name(), name()) for _ in range(size // 40))[:size]

    while len(messages) < length:
        id, roll = f"call_{len(messages)}", rng.random()
        if roll < 0.35:
            if rng.random() < 0.5:
                paths.append(f"src/{rng.choice(_WORDS)}/{name()}.py")
                path = paths[-1]
            else:
                path = rng.choice(paths)
            call, result = ToolCall(id, "read_file", {"path": path}), filler("def {}(x):\n    return {}(x)\n")
        elif roll < 0.6:
            call, result = (
                ToolCall(id, "edit_file", {"path": rng.choice(paths), "new": f"{name()}()"}),
                "Done.",
            )
        elif roll < 0.8:
            call = ToolCall(id, "run_tests", {"select": rng.choice(tests)})
            tests.append(f"tests/test_{name()}.py")
            result = filler("checks/{}.py::{} PASSED\n") + f"\nFAILED {tests[-1]} - KeyError: 'total'"
        elif roll < 0.92:
            call = ToolCall(id, "build", {"after": rng.choice(builds), "ticket": rng.choice(tickets)})
            builds.append(f"b-{rng.getrandbits(24):06x}")
            result = f'{{"build_id": "{builds[-1]}", "status": "queued"}}'
        else:
            tickets.append(f"BILL-{rng.randrange(10_000)}")
            aborted = ToolCall(id, "run_tests", {"select": rng.choice(tests)})
            messages.append(Message.assistant(aborted, stop_reason="aborted"))
            messages.append(Message.user(f"Stop, and look at {tickets[-1]} first."))
            continue
        messages += [Message.assistant(call), Message.tool(id, result)]
    return messages
