"""`agentstate export`."""

import os
from pathlib import Path
from typing import Annotated

import typer

from agentstate import AgentStateError
from agentstate.cli import output
from agentstate.cli.options import JsonOption, OwnerOption, StoreOption, existing_store, resolve_id
from agentstate.cli.progress import progress_bar
from agentstate.exporting import ExportFormat, export_file, export_folder, export_text
from agentstate.records.base import counted

_BY_SUFFIX: dict[str, ExportFormat] = {".html": "html", ".htm": "html", ".md": "markdown"}


async def export(
    prefixes: Annotated[
        list[str] | None, typer.Argument(metavar="[SESSION]...", help="Default: all sessions.")
    ] = None,
    format: Annotated[
        ExportFormat | None,
        typer.Option(help="Default: by an .html or .md ending, or else agentstate's own."),
    ] = None,
    path: Annotated[
        str | None,
        typer.Option("--output", "-o", metavar="PATH", help="A file for one session, or a folder."),
    ] = None,
    owner: OwnerOption = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace files that are there.")] = False,
    location: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Write sessions out: without loss, for a provider or another system, or as a page to read."""
    suffix = Path(path or "").suffix.lower()
    format = format or _BY_SUFFIX.get(suffix, "agentstate")
    errors: list[AgentStateError] = []
    async with existing_store(location) as store:
        ids = list(dict.fromkeys([await resolve_id(store, prefix) for prefix in prefixes or ()]))
        ids = ids or [meta.id for meta in await store.list(owner=owner, on_error=errors.append)]
        if path is None:
            if len(ids) > 1 and format != "agentstate":
                raise typer.BadParameter(
                    f"{format} holds one session a file: name one, or give --output FOLDER"
                )
            for id in ids:
                await output.stream(export_text(store.session(id), format))
            return output.fail_with(errors)
        is_folder = os.path.isdir(path) or path.endswith(("/", os.sep))
        if len(ids) == 1 and not is_folder and (prefixes or suffix):
            files = [await export_file(store.session(ids[0]), path, format, overwrite=overwrite)]
        elif suffix in (*_BY_SUFFIX, ".json", ".jsonl") and not is_folder:
            raise typer.BadParameter(f"there are {len(ids)} sessions to export, so --output must be a folder")
        else:
            with progress_bar("Exporting") as advance:
                files = await export_folder(
                    store,
                    path,
                    format,
                    session_ids=ids,
                    overwrite=overwrite,
                    on_progress=advance,
                    on_error=errors.append,
                )
    output.result({"files": [*map(str, files)]}, f"Wrote {counted(len(files), 'file')} to {path}.", as_json)
    return output.fail_with(errors)
