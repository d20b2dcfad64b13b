"""The table of commands, and the one place where errors become messages and exit statuses."""

import asyncio
import atexit
import functools
import gc
import importlib
import sys
from collections.abc import Callable, Coroutine
from typing import Any, NoReturn, cast, get_type_hints

import typer
from typer.core import TyperCommand, TyperGroup

from agentstate import AgentStateError
from agentstate.cli import output

Command = Callable[..., Coroutine[Any, Any, None]]

# Only the module of the command that runs is imported.
COMMANDS = {
    "list": "browse.list_sessions",
    "show": "show.show",
    "tail": "browse.tail",
    "search": "browse.search",
    "memory": "memory.memory",
    "stats": "browse.stats",
    "runs": "runs.list_runs",
    "send": "runs.send",
    "cancel": "runs.cancel",
    "retry": "runs.retry",
    "pending": "decisions.pending",
    "approve": "decisions.approve",
    "reject": "decisions.reject",
    "answer": "decisions.answer",
    "settle": "decisions.settle",
    "abandon": "decisions.abandon",
    "compact": "maintenance.compact",
    "fork": "maintenance.fork",
    "import": "transfer.import_files",
    "export": "transfer.export",
    "copy": "transfer.copy",
    "generate-key": "keys.generate",
    "rotate-key": "keys.rotate",
    "verify": "maintenance.verify",
    "repair": "maintenance.repair",
    "prune": "maintenance.prune",
    "delete": "maintenance.delete",
    "erase": "maintenance.erase",
}


def main() -> NoReturn:
    """Run the command line. The exit status is 0 for success, 1 for failure and 2 for wrong usage."""
    output.prepare_streams()
    atexit.register(gc.freeze)  # Stores are closed by then, and the last collections only delay the exit.
    words = sys.argv[1:] or ["--help"]
    if words == ["--version"]:
        from importlib.metadata import version

        output.line(f"agentstate {version('agentstate-toolkit')}")
        sys.exit(0)
    try:
        status = _app(words[0])(words, prog_name="agentstate", standalone_mode=False)
    except typer.TyperException as error:
        output.error(f"{error.format_message()} (see --help)")
        status = error.exit_code
    except (AgentStateError, OSError) as error:  # The latter is output that cannot be written.
        output.error(str(error))
        status = 1
    sys.exit(status)


def _app(first_word: str = "") -> typer.Typer:
    """The program with the command that this word names, or else with all of them."""
    app = typer.Typer(
        cls=_Group,
        help="Inspect and look after the sessions of LLM agents.",
        epilog="--version prints the version.",
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(lambda: None)  # Without one, Typer takes a single command for the whole program.
    for name in [first_word] if first_word in COMMANDS else COMMANDS:
        module, function = COMMANDS[name].split(".")
        command = getattr(importlib.import_module(f"agentstate.cli.{module}"), function)
        app.command(name, cls=_Command)(_blocking(command))
    return app


class _Quick:
    """Leaves alone the values that need no conversion: Typer imports pydantic for it, which doubles a short run."""

    callback: Callable[..., Any] | None
    get_params: Callable[[Any], list[Any]]

    def parse_args(self, ctx: Any, args: list[str]) -> Any:
        hints = get_type_hints(self.callback)
        for param in self.get_params(ctx):
            if param.nargs == 1 and not param.multiple and (param.name == "help" or not param.callback):
                is_text = hints.get(param.name) in (str, str | None)
                vars(param)["process_value"] = functools.partial(_process_value, param, is_text)
        return cast(Any, super()).parse_args(ctx, args)


class _Group(_Quick, TyperGroup):
    pass


class _Command(_Quick, TyperCommand):
    pass


def _process_value(param: Any, is_text: bool, ctx: Any, value: object) -> object:
    is_left_out = value is None and not param.required
    if is_left_out or (is_text and isinstance(value, str) and value.isprintable()):
        return value
    return type(param).process_value(param, ctx, value)


def _blocking(command: Command) -> Callable[..., None]:
    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        asyncio.run(command(**arguments))

    return run
