"""Verifying, salvaging and repairing, on top of a backend's `Recovery`."""

import contextlib
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

import anyio.to_thread
from msgspec.structs import replace

from agentstate.backends.base import Recovery, Row, Scan
from agentstate.errors import AgentStateError, CorruptSession, EncryptionError, SessionNotFound, Unsupported
from agentstate.log import views
from agentstate.log.base import SessionLog
from agentstate.log.checks import OnError, OnProgress
from agentstate.log.encrypted import EncryptedBackend
from agentstate.log.rows import RowCodec
from agentstate.records.base import now_utc
from agentstate.records.damage import DamageReport, Fault, Lost, VerifyResult
from agentstate.records.entries import SessionEntry
from agentstate.records.meta import MEMORIES, SessionMeta, is_memory
from agentstate.records.runs import closing_for_copy, open_mark


class SalvagedSession(NamedTuple):
    """A session as a repair would leave it, and what that would cost.

    Attributes:
        meta: Its metadata, or as much as survives of it.
        entries: Its log, with a `Lost` entry at each position that cannot be read.
        report: The damage.
    """

    meta: SessionMeta
    entries: list[SessionEntry]
    report: DamageReport


class _Storage(NamedTuple):
    """What it takes to get around a store's own checks."""

    recovery: Recovery
    codec: RowCodec
    version: int


async def _recovery_of(log: SessionLog) -> _Storage | None:
    rows = (await log.capabilities()).rows
    recovery = rows and rows.backend.recovery
    return _Storage(recovery, rows.codec, rows.migrator.version) if rows and recovery else None


async def _key_error(log: SessionLog) -> EncryptionError | None:
    """The error for a missing or wrong key, which must not pass for damage to every session."""
    if rows := (await log.capabilities()).rows:
        with contextlib.suppress(AgentStateError):
            try:
                await rows.backend.meta("")  # No session's id.
            except EncryptionError as error:
                return error
    return None


class _Reading:
    """Decodes what a scan finds: a row can have the right checksum and still be no entry."""

    def __init__(self, codec: RowCodec, *, keep: bool) -> None:
        self.codec = codec
        self.found: dict[int, tuple[SessionEntry, bytes]] = {}
        self.unreadable: list[int] = []
        self._keep = keep

    def __call__(self, positions: Sequence[int], payloads: Sequence[bytes]) -> None:
        try:
            entries = self.codec.decode(positions, payloads)
            if self._keep:
                self.found.update(zip(positions, zip(entries, payloads, strict=True), strict=True))
        except (ValueError, RecursionError):
            if len(positions) == 1:
                self.unreadable += positions
                return
            for position, payload in zip(positions, payloads, strict=True):
                self([position], [payload])

    def report(self, id: str, scan: Scan, *, partial: bool) -> DamageReport:
        faults = [Fault(f"position {at}", "what is stored there is no entry") for at in self.unreadable]
        lost = [*scan.lost, *(() if partial else scan.spoiled), *((at, at + 1) for at in self.unreadable)]
        return DamageReport(
            id, scan.faults + faults, _joined(lost), scan.end_unknown, scan.description_lost, scan.torn_bytes
        )


def _joined(ranges: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    joined: list[tuple[int, int]] = []
    for start, stop in sorted(ranges):
        if joined and start <= joined[-1][1]:
            joined[-1] = joined[-1][0], max(joined[-1][1], stop)
        elif start < stop:
            joined.append((start, stop))
    return joined


async def verify(
    log: SessionLog, ids: Collection[str] | None, on_progress: OnProgress | None
) -> VerifyResult:
    """Check some sessions, or all of them and the storage itself. Without its key, only by their checksums."""
    rows, storage = (await log.capabilities()).rows, await _recovery_of(log)
    if not (rows and storage and (error := await _key_error(log))):
        return await _verify(log, storage, ids, on_progress)
    if rows.is_encrypted:
        raise error
    keyless = EncryptedBackend(rows.backend.as_encrypted(), ())
    assert keyless.recovery
    try:
        return await _verify(log, storage._replace(recovery=keyless.recovery), ids, on_progress)
    finally:
        await keyless.close()


async def _verify(
    log: SessionLog, storage: _Storage | None, ids: Collection[str] | None, on_progress: OnProgress | None
) -> VerifyResult:
    result = VerifyResult()
    chosen = list(dict.fromkeys(ids)) if ids is not None else await _all_ids(log, storage, result.faults)
    for done, id in enumerate(chosen):
        if on_progress:
            on_progress(done, len(chosen))
        try:
            report = await _verify_one(log, storage, id)
        except SessionNotFound:
            if ids is not None:
                raise
            continue  # It was deleted meanwhile.
        except CorruptSession as error:
            report = DamageReport(id, [Fault(error.place, error.problem)])
        except AgentStateError as error:
            report = DamageReport(id, [Fault("the whole session", str(error))])
        result.checked += 1
        if report.faults or report.torn_bytes:
            (result.damaged if report.faults else result.torn).append(report)
    if on_progress:
        on_progress(len(chosen), len(chosen))
    return result


async def _all_ids(log: SessionLog, storage: _Storage | None, faults: list[Fault]) -> list[str]:
    if storage:
        ids, nameless = await storage.recovery.sessions()
        faults += [*await storage.recovery.check(), *nameless]
        return ids
    metas = await views.list_all(log, lambda error: faults.append(Fault("the list of sessions", str(error))))
    return [meta.id for meta in metas]


async def _verify_one(log: SessionLog, storage: _Storage | None, id: str) -> DamageReport:
    if storage is None:
        await log.load(id)
        return DamageReport(id)
    reading = _Reading(storage.codec, keep=False)
    return reading.report(id, await storage.recovery.scan(id, reading), partial=False)


async def salvage(log: SessionLog, id: str, *, partial: bool) -> SalvagedSession:
    """Read what is intact."""
    if (storage := await _recovery_of(log)) is None:
        return SalvagedSession(*await log.load(id), DamageReport(id))
    return (await _salvage(storage, id, partial))[0]


async def _salvage(storage: _Storage, id: str, partial: bool) -> tuple[SalvagedSession, Scan, _Reading]:
    reading = _Reading(storage.codec, keep=True)
    scan = await storage.recovery.scan(id, reading)
    report = reading.report(id, scan, partial=partial)
    entries = await anyio.to_thread.run_sync(_entries, scan, reading, report)
    meta = scan.meta or SessionMeta(id, version=0)
    if is_memory(id):  # Or one whose metadata is lost would be in no list, and so in no backup.
        meta = replace(meta, parent_id=MEMORIES)
    version = meta.version or storage.version
    meta = replace(meta, version=version, sequence=scan.sequence, entry_count=len(entries))
    return SalvagedSession(meta, entries, report), scan, reading


def _entries(scan: Scan, reading: _Reading, report: DamageReport) -> list[SessionEntry]:
    for start, stop in report.lost:
        for position in range(start, stop):
            reading.found.pop(position, None)
    found = reading.found
    entries = [found[at][0] if at in found else Lost(position=at) for at in range(scan.count)]
    # What the run lost may be the only record that a tool was called, so it must not go on.
    if (mark := open_mark(entries)) and report.lost and report.lost[-1][1] > mark.start:
        *unread, end = closing_for_copy(entries)
        closing = [*unread, replace(end, reason="entries of this run were lost")]
        entries += [replace(each, position=at) for at, each in enumerate(closing, len(entries))]
        report.abandoned_run = mark.run_id
    return entries


async def repair(
    log: SessionLog, id: str | None, partial: bool, on_progress: OnProgress | None, on_error: OnError | None
) -> list[DamageReport]:
    """Repair one session, or all that are damaged."""
    if key_error := await _key_error(log):
        raise key_error
    ids = [id] if id else [each.session_id for each in (await verify(log, None, on_progress)).damaged]
    reports = []
    for each in ids:
        try:
            if report := await _repair_one(log, each, partial):
                reports.append(report)
        except AgentStateError as error:
            if on_error is None:
                raise
            on_error(error)
    return reports


async def _repair_one(log: SessionLog, id: str, partial: bool) -> DamageReport | None:
    """Put the salvaged session in place of a damaged one. None means that it is sound."""
    if (storage := await _recovery_of(log)) is None:
        try:
            await log.load(id)
        except CorruptSession as error:
            raise Unsupported(
                f"{type(log).__name__} cannot repair session {id!r}: {error.problem}. "
                "If it wraps a built-in store, repair that one"
            ) from error
        return None
    while (await _verify_one(log, storage, id)).faults:
        (meta, entries, report), scan, reading = await _salvage(storage, id, partial)
        if not report.faults:
            break  # Another repair was first.
        meta = replace(meta, sequence=meta.sequence + 1, generation=meta.sequence + 1, updated_at=now_utc())
        rows = await anyio.to_thread.run_sync(_rows, entries, reading)
        report.original = await storage.recovery.restore(scan.stamp, meta, rows)
        if report.original:
            return report
    return None


def _rows(entries: list[SessionEntry], reading: _Reading) -> list[Row]:
    """Entries that survive keep their bytes."""
    stored = {at: payload for at, (_, payload) in reading.found.items()}
    return [reading.codec.encode(entry, at, stored.get(at)) for at, entry in enumerate(entries)]
