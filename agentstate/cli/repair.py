"""`agentstate repair`."""

from typing import Annotated

import typer

from agentstate import AgentStateError, StorageError
from agentstate.cli import output
from agentstate.cli.options import JsonOption, StoreOption, existing_store
from agentstate.cli.progress import progress_bar
from agentstate.cli.verify import show_report


async def repair(
    id: Annotated[str | None, typer.Argument(metavar="[SESSION]", help="A whole id. Default: all.")] = None,
    partial: Annotated[
        bool, typer.Option("--partial", help="Keep intact parts of damaged batches too.")
    ] = False,
    location: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Save what is intact of damaged sessions, and keep a copy of the original."""
    errors: list[AgentStateError] = []
    async with existing_store(location) as store:
        with progress_bar("Repairing") as advance:
            reports = await store.repair(id, partial=partial, on_progress=advance, on_error=errors.append)
            if id is None:  # Damage outside any session is still there, and must not pass for success.
                left = (await store.verify(on_progress=advance)).faults
                errors += [StorageError(f"not repaired: {each.place}: {each.problem}") for each in left]
    if as_json:
        output.as_json(reports)
    else:
        for report in reports:
            show_report(report, "was repaired")
        if not reports and not errors:
            output.line("Nothing is damaged.")
    output.fail_with(errors)
