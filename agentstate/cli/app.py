"""The table of commands, and the one place where errors become messages and exit statuses."""

import asyncio
import functools
import sys
from collections.abc import Callable, Coroutine
from typing import Any, NoReturn

import typer

from agentstate import AgentStateError
from agentstate.cli import output
from agentstate.cli.compact import compact
from agentstate.cli.copy import copy
from agentstate.cli.decisions import abandon, approve, pending, reject, settle
from agentstate.cli.export import export
from agentstate.cli.fork import fork
from agentstate.cli.import_files import import_files
from agentstate.cli.list_sessions import list_sessions
from agentstate.cli.removal import delete, prune
from agentstate.cli.repair import repair
from agentstate.cli.search import search
from agentstate.cli.show import show
from agentstate.cli.stats import stats
from agentstate.cli.tail import tail
from agentstate.cli.verify import verify

Command = Callable[..., Coroutine[Any, Any, None]]

COMMANDS: dict[str, Command] = {
    "list": list_sessions,
    "show": show,
    "tail": tail,
    "search": search,
    "stats": stats,
    "pending": pending,
    "approve": approve,
    "reject": reject,
    "settle": settle,
    "abandon": abandon,
    "compact": compact,
    "fork": fork,
    "import": import_files,
    "export": export,
    "copy": copy,
    "verify": verify,
    "repair": repair,
    "prune": prune,
    "delete": delete,
}


def main() -> NoReturn:
    """Run the command line. The exit status is 0 for success, 1 for failure and 2 for wrong usage."""
    output.prepare_streams()
    try:
        status = _app()(sys.argv[1:] or ["--help"], prog_name="agentstate", standalone_mode=False)
    except typer.TyperException as error:
        output.error(f"{error.format_message()} (see --help)")
        status = error.exit_code
    except (AgentStateError, OSError) as error:  # The latter is output that cannot be written.
        output.error(str(error))
        status = 1
    sys.exit(status)


def _app() -> typer.Typer:
    app = typer.Typer(
        help="Inspect and look after the sessions of LLM agents.",
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for name, command in COMMANDS.items():
        app.command(name)(_blocking(command))
    return app


def _blocking(command: Command) -> Callable[..., None]:
    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        asyncio.run(command(**arguments))

    return run
