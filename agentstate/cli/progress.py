"""A progress bar for long work. It shows only on a terminal, and leaves nothing behind."""

import contextlib
import sys
from collections.abc import Iterator

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from agentstate import OnProgress
from agentstate.cli import output


@contextlib.contextmanager
def progress_bar(title: str) -> Iterator[OnProgress]:
    """Gives a function that takes how much is done, and of how much. The bar appears at its first call."""
    columns = TextColumn(title), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    bar = Progress(*columns, console=output.console(True), transient=True, redirect_stdout=False)
    task = bar.add_task(title)

    def advance(done: int, total: int) -> None:
        bar.update(task, completed=done, total=total)
        if done < total and sys.stderr.isatty():
            bar.start()

    try:
        yield advance
    finally:
        if bar.live.is_started:
            bar.stop()
