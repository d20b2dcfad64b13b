"""The commands that move sessions in and out of a store: `import`, `export` and `copy`."""

import os
from pathlib import Path
from typing import Annotated

import typer

from agentstate import AgentStateError, connect
from agentstate.cli import output
from agentstate.cli.options import JsonOption, OwnerOption, StoreOption, existing_store, keys_in, resolve_id
from agentstate.exporting import ExportFormat, export_file, export_folder, export_text
from agentstate.exporting.exporter import all_ids
from agentstate.importing import ImportResult, import_paths
from agentstate.maintenance.erase import sessions_of
from agentstate.records.base import counted

_BY_SUFFIX: dict[str, ExportFormat] = {".html": "html", ".htm": "html", ".md": "markdown"}


async def import_files(
    paths: Annotated[
        list[str],
        typer.Argument(metavar="PATH...", help="JSON, JSON Lines, SQLite or zip files, or folders."),
    ],
    location: StoreOption = None,
    as_json: JsonOption = False,
    update: Annotated[
        bool, typer.Option("--update", help="Add to a conversation's session what it has gained since.")
    ] = False,
    threads: Annotated[
        bool,
        typer.Option(
            "--threads", help="Copy a LangGraph file's threads whole, for AgentStateSaver to go on with."
        ),
    ] = False,
) -> None:
    """Store transcripts as sessions.

    The format is detected. Sources are only read, and importing again adds nothing.
    """
    async with connect(location, encryption_key=keys_in()) as store:
        if threads:
            from agentstate.integrations.langgraph._sqlite_file import import_threads

            results = [await import_threads(store, path) for path in paths]
        else:
            with output.progress_bar("Importing") as advance:
                results = await import_paths(store, paths, on_progress=advance, update=update)
    for result in results:
        is_unchanged = update and not any(each.created or each.updated for each in result.sessions)
        _print_import(result, problems_only=as_json or (is_unchanged and len(results) > 1))
        if not threads and any(session.format == "langgraph" for session in result.sessions):
            output.warning(
                f"{result.file}: these sessions are to read; for a graph to go on with them, add --threads"
            )
    if as_json:
        output.as_json(results)
    elif len(results) > 1 or any(len(result.sessions) != 1 or result.skipped for result in results):
        output.line(_import_totals(results))
    if any(result.error for result in results):
        raise typer.Exit(1)


def _print_import(result: ImportResult, *, problems_only: bool) -> None:
    for session in [] if problems_only else result.sessions:
        verdict = ("imported as ", "green") if session.created else ("already stored as ", "dim")
        verdict = ("updated ", "green") if session.updated else verdict
        details = f" ({session.format}, {counted(session.message_count, 'message')})"
        output.line(f"{result.file}: ", verdict, (session.id, "bold"), details)
    for note in result.skipped:
        output.warning(f"{result.file}: {note}")
    if result.error:
        output.error(f"{result.file}: {result.error}")


def _import_totals(results: list[ImportResult]) -> str:
    created = [session.created for result in results for session in result.sessions]
    updated = sum(session.updated for result in results for session in result.sessions)
    skipped = sum(len(result.skipped) for result in results)
    failed = sum(bool(result.error) for result in results)
    return (
        f"{counted(sum(created), 'session')} imported, {f'{updated} updated, ' if updated else ''}"
        f"{created.count(False) - updated} already stored, "
        f"{skipped} skipped, {counted(failed, 'file')} failed"
    )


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
        if owner is not None:
            owned = [meta.id for meta in reversed(await sessions_of(store, owner, errors.append))]
            if others := [id for id in ids if id not in owned]:
                raise typer.BadParameter(f"session {others[0]!r} is not among those of {owner!r}")
            ids = ids or owned
        elif not ids:
            ids = await all_ids(store, format, errors.append)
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
            with output.progress_bar("Exporting") as advance:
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


async def copy(
    target: Annotated[
        str, typer.Argument(metavar="TARGET", help="The store to copy to. It is made if need be.")
    ],
    location: StoreOption = None,
    sessions: Annotated[
        list[str] | None,
        typer.Option("--session", metavar="SESSION", help="Only this session; may be repeated."),
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace sessions that are different or newer in the target.")
    ] = False,
    decrypt: Annotated[bool, typer.Option("--decrypt", help="The target is not encrypted.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Copy sessions to another store, or bring a backup up to date.

    The target's key is AGENTSTATE_TARGET_KEY, or else the source's, AGENTSTATE_KEY.
    """
    keys = keys_in("AGENTSTATE_TARGET_KEY")
    if decrypt and keys:
        raise typer.BadParameter("--decrypt writes plain text, but AGENTSTATE_TARGET_KEY is set")
    keys = None if decrypt else keys or keys_in()
    async with existing_store(location) as source, connect(target, encryption_key=keys) as destination:
        ids = [await resolve_id(source, each) for each in sessions] if sessions else None
        with output.progress_bar("Copying") as advance:
            result = await source.copy(
                destination, ids, overwrite=overwrite, on_progress=advance, on_error=lambda _: None
            )
    if as_json:
        errors = [str(error) for error in result.errors]
        output.as_json({"copied": result.copied, "unchanged": result.unchanged, "errors": errors})
    else:
        output.line(f"Copied {counted(len(result.copied), 'session')}; {len(result.unchanged)} up to date.")
    output.fail_with(result.errors)
