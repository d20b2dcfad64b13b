"""Reading a selection from a log, at a cost that depends on what is selected."""

from collections.abc import Iterator, Sequence

from agentstate.backends.base import Selection, Sink, feed
from agentstate.backends.jsonl.frames import KEY_TRACK, Damage, Placed, Seal
from agentstate.backends.jsonl.reader import LogFile
from agentstate.backends.jsonl.scan import runs
from agentstate.records.meta import keep_last
from agentstate.records.tracks import COMMON_TRACK, is_wanted


def read(log: LogFile, last: Placed, selection: Selection, sink: Sink) -> None:
    """Feed the selected entries, as of the commit `last`, to a sink."""
    span, tracks = selection.span(last.seal.end), selection.tracks
    if not span:
        return
    if tracks is None or (selection.last is None and COMMON_TRACK in tracks):
        _scan(log, last, span, tracks, sink)
    elif selection.last is None or COMMON_TRACK not in tracks:
        feed(sink, _latest(log, last, span, tracks, selection.last))
    else:
        # The last messages are usually the last entries, and a scan of those is the quickest way to them.
        near: list[tuple[Sequence[int], Sequence[bytes]]] = []
        _scan(log, last, span[-selection.last :], tracks, lambda *run: near.append(run))
        earlier, lacking = span[: -selection.last], selection.last - sum(len(run[0]) for run in near)
        if earlier and lacking:
            feed(sink, _latest(log, last, earlier, tracks, lacking))
        for run in near:
            sink(*run)


def _scan(log: LogFile, last: Placed, span: range, tracks: frozenset[str] | None, sink: Sink) -> None:
    """Every frame in the span, forwards."""
    offset, position = log.locate(span.start, last)
    for run in runs(log, offset, last.stop, position):
        skipped = max(span.start - run.position, 0)
        positions = range(run.position + skipped, min(run.position + len(run.entries), span.stop))
        entries = run.entries[skipped : skipped + len(positions)]
        if tracks is None or not run.tracks:
            sink(positions, entries)
        else:
            wanted = [at for at in positions if is_wanted(run.tracks.get(at, COMMON_TRACK), tracks)]
            sink(wanted, [run.entries[at - run.position] for at in wanted])
        if span.stop < last.seal.end and run.position + len(run.entries) >= span.stop:
            return


def _pick(
    seal: Seal, entries: Sequence[bytes], span: range, tracks: frozenset[str]
) -> list[tuple[int, bytes]]:
    first = seal.end - len(entries)
    return [
        (position, entry)
        for position, entry in enumerate(entries, first)
        if position in span and (seal.tracks is None or is_wanted(seal.tracks[position - first], tracks))
    ]


def _latest(
    log: LogFile, last: Placed, span: range, tracks: frozenset[str], count: int | None
) -> list[tuple[int, bytes]]:
    """Only the frames on the wanted tracks, backwards until there are enough entries."""
    if span.stop < last.seal.end:
        last = log.frame_holding(span.stop - 1, last)
    heads = log.cursor(last).heads
    wanted = {
        track: offset for track, offset in heads.items() if track != KEY_TRACK and is_wanted(track, tracks)
    }
    found: list[tuple[int, bytes]] = []
    for frame in walk_tracks(log, last, wanted):
        if frame.seal.end <= span.start:
            break
        found += reversed(_pick(frame.seal, log.body(frame), span, tracks))
        if count is not None and len(found) >= count:
            break
    return keep_last(found[::-1], count)


def walk_tracks(log: LogFile, last: Placed, heads: dict[str, int]) -> Iterator[Placed]:
    """The frames on some tracks, newest first. This uses up `heads`."""
    while offset := max(heads.values(), default=0):
        frame = last if offset == last.offset else log.seal_at(offset)
        previous = frame.seal.prev or {}
        for track, head in heads.items():
            if head == offset:
                heads[track] = previous.get(track, offset)
                if heads[track] >= offset:
                    raise Damage(offset, "lines were added or removed before this one")
        yield frame
