"""How much of what an agent goes on to use is still in its view after compaction. No model is called.

At each tool call with over 1,500 tokens of history, that history is compacted to a quarter, the system
prompt aside. The score is the share of the call's argument values, among those that the history held, that
the view still holds. Values are strings and numbers of three or more characters, matched as substrings.
"""

import argparse
import json
import time
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path

from agentstate.compaction.compactor import SummarizingCompactor
from agentstate.compaction.tokens import CountTokens, estimate_tokens, view_tokens
from agentstate.context.turns import exchanges
from agentstate.errors import BudgetTooSmall
from agentstate.formats import openai_chat
from agentstate.records.entries import Message
from benchmarks.coding import coding_session

COUNTERS: dict[str, CountTokens] = {"default": estimate_tokens, "len//4": lambda text: len(text) // 4}
Method = Callable[[list[Message], int, CountTokens], list[Message]]


def window(history: list[Message], budget: int, count: CountTokens) -> list[Message]:
    """The latest whole exchanges that fit."""
    kept: list[Message] = []
    for exchange in reversed(exchanges(history)):
        budget -= view_tokens(exchange.messages, count)
        if budget < 0:
            break
        kept[:0] = exchange.messages
    return kept


def masking(history: list[Message], budget: int, count: CountTokens) -> list[Message]:
    """Results are masked, oldest first, until the history fits. If it never does, a window follows."""
    masked = list(history)
    excess = view_tokens(history, count) - budget
    for index, message in enumerate(history):
        if excess > 0 and message.tool_results:
            masked[index] = Message.tool(message.tool_results[0].call_id, "[omitted]")
            excess -= view_tokens([message], count) - view_tokens([masked[index]], count)
    return window(masked, budget, count)


def compactor(history: list[Message], budget: int, count: CountTokens) -> list[Message]:
    """`SummarizingCompactor` with no summariser. A budget that it refuses keeps nothing."""
    try:
        view = SummarizingCompactor(budget, target=1.0, count_tokens=count).compact_sync(history).messages
    except BudgetTooSmall:
        return []
    if view_tokens(view, count) > budget:
        raise AssertionError("the view is over its budget")
    return view


METHODS: dict[str, Method] = {"sliding window": window, "masking": masking, "compactor": compactor}


def _values(data: object) -> Iterator[str]:
    if isinstance(data, dict | list):
        for inner in data.values() if isinstance(data, dict) else data:
            yield from _values(inner)
    elif data is not None and not isinstance(data, bool) and len(str(data)) >= 3:
        yield str(data)


def _texts(messages: list[Message]) -> list[str]:
    calls = [call.arguments for message in messages for call in message.tool_calls]
    return [*(message.text for message in reversed(messages)), *_values(calls)]


def _held(values: list[str], messages: list[Message]) -> list[str]:
    texts = _texts(messages)
    return [value for value in values if any(value in text for text in texts)]


def _used(message: Message, history: list[Message]) -> list[str]:
    return _held(list(_values([call.arguments for call in message.tool_calls])), history)


def recorded(runs: list[list[Message]], count: CountTokens) -> Counter[str]:
    """The values that each method keeps, and under "values" how many there were."""
    kept: Counter[str] = Counter()
    for run in runs:
        messages = [message for message in run if message.role != "system"]
        for index, message in enumerate(messages):
            history = messages[:index]
            if (values := _used(message, history)) and (size := view_tokens(history, count)) > 1500:
                kept["values"] += len(values)
                for name, method in METHODS.items():
                    kept[name] += len(_held(values, method(history, size // 4, count)))
    return kept


def repeated(messages: list[Message], budget: int, count: CountTokens) -> Counter[str]:
    """The same score when each method keeps one view within a fixed budget, compacting it again and again."""
    kept: Counter[str] = Counter()
    views: dict[str, list[Message]] = {name: [] for name in METHODS}
    for index, message in enumerate(messages):
        if message.role == "assistant":
            values = _used(message, messages[:index])
            kept["values"] += len(values)
            for name, method in METHODS.items():
                if view_tokens(views[name], count) > budget:
                    views[name] = method(views[name], budget, count)
                    kept[f"{name} runs"] += 1
                kept[name] += len(_held(values, views[name]))
        for view in views.values():
            view.append(message)
    return kept


def _report(title: str, measure: Callable[[], Counter[str]]) -> None:
    started = time.perf_counter()
    kept = measure()
    shares = ", ".join(f"{name} {kept[name] / max(1, kept['values']):.1%}" for name in METHODS)
    runs = f", {kept['compactor runs']} compactions" if kept["compactor runs"] else ""
    print(f"{title}: {shares} ({kept['values']} values{runs}, {time.perf_counter() - started:.0f} s)")


def main(argv: list[str]) -> None:
    """Print each method's score on the recorded runs, if any are given, and on a generated coding session."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks retention", description=__doc__)
    parser.add_argument("data", nargs="?", type=Path, help="tau-bench runs: a JSON list with `traj` in each")
    parser.add_argument("--messages", type=int, default=1000, help="of the coding session; 0 skips it")
    parser.add_argument("--budget", type=int, default=20_000, help="for the coding session")
    arguments = parser.parse_args(argv)
    if arguments.data:
        runs = [openai_chat.decode(run["traj"]) for run in json.loads(arguments.data.read_bytes())]
        for name, count in COUNTERS.items():
            _report(f"{arguments.data.name}, {name} counter", partial(recorded, runs, count))
    if arguments.messages:
        session = coding_session(arguments.messages)
        _report(
            "generated coding session", partial(repeated, session, arguments.budget, cache(estimate_tokens))
        )
