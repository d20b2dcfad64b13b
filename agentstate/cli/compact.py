"""`agentstate compact`."""

from typing import Annotated

import typer

from agentstate import SummarizingCompactor
from agentstate.cli import output
from agentstate.cli.options import JsonOption, SessionArgument, StoreOption, existing_session
from agentstate.records.base import counted


async def compact(
    prefix: SessionArgument,
    budget: Annotated[
        int, typer.Option(min=1, metavar="TOKENS", help="The most that the view may take.")
    ] = 100_000,
    summary: Annotated[
        str | None, typer.Option(metavar="TEXT", help="Your own summary of the oldest turns.")
    ] = None,
    location: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Shrink the model's view of a session, without a model. The originals stay."""
    compactor = SummarizingCompactor(normal_budget=budget)
    if summary is not None:
        compactor.set_summary(summary)
    async with existing_session(location, prefix) as session:
        result = await session.compact(compactor)
    before, after = result.tokens_before, result.tokens_after
    text = f"The view takes {before:,} tokens, within the budget of {budget:,}, so nothing was done."
    if result.passes:
        folded = counted(result.removed_count, "message")
        text = (
            f"Compacted from {before:,} to {after:,} tokens, folding {folded} ({', '.join(result.passes)})."
        )
    output.result({name: value for name, value in vars(result).items() if name != "messages"}, text, as_json)
