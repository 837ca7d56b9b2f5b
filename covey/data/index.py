"""Lists the windows in the cache with their targets, and splits off those to hold out."""

import math
import zlib
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from covey.data.cache import CachedSource, Piece, RowCache
from covey.data.continuation import LogEnd, LogStart
from covey.data.events import ClassEvents
from covey.data.rows import OPTIONAL, ExampleSpec, Target, tag_number, window_ends
from covey.data.side_labels import DeviceLabels
from covey.data.splice import Part
from covey.data.suspect import SuspectRows, absurd_in
from covey.data.table import CachedTable
from covey.data.view import MemoryTable, Windows
from covey.faults import Code, Fault
from covey.logs.frame import median
from covey.logs.numbers import read_number

_TOLERANCE = 1e-6
_LEAST_LIVES = 4


class WindowIndex(NamedTuple):
    """Every window of a device, and what was learnt of its rows while listing them."""

    windows: Windows
    sources: np.ndarray
    """The number of each window's source. The sensor topic is one source."""
    longest: int
    """Rows in the longest recording."""
    labelled: int
    """Rows that have a target."""
    digest: int
    """A checksum that changes when the windows do."""
    faulty: int
    """Unlabelled rows that end no window, as they came from a faulty sensor."""
    events: dict[str, Counter[int]]
    """For each class, with a window or not: how many of its events have each number of rows."""
    absurd: Fault | None
    """The rows that are in no window, for an absurd reading or target."""


def build_index(
    cache: RowCache,
    parts: list[Part],
    labels: DeviceLabels,
    spec: ExampleSpec,
    memory_bytes: float,
) -> WindowIndex:
    """Values are copied into memory if they come to no more than `memory_bytes`."""
    data, kind, span = spec.data, spec.target, spec.span
    stored, suspects = CachedTable(cache, (part.stretch for part in parts)), SuspectRows(cache)
    shape = (len(stored), len(data.channels))
    values = np.empty(shape, np.float32) if 4 * math.prod(shape) <= memory_bytes else None
    predicted = (
        [data.channels.index(data.target)] if kind == "none" and data.target else slice(None)
    )
    predicted = [0] if kind == "event" else predicted
    width = len(data.channels) if kind == "none" and not data.target else 1
    codes = ClassEvents() if kind == "class" else None
    starts, sources = [np.zeros(0, np.int64)], [np.zeros(0, np.int32)]
    targets = [np.zeros((0, width), np.float32)]
    base = run = longest = labelled = faulty = digest = absurd_rows = 0
    columns, spoiled = (*data.channels, data.target or data.labels or ""), set[int]()
    end: LogEnd | None = None
    for part, rows in read_parts(cache, parts):
        source = cache.sources[part.stretch.piece.source]
        dated = source.start is not None and not spec.life  # For a life, each log is a unit.
        if dated and end and LogStart.of(source.name, rows["time"], data).follows(*end):
            rows["first"][0] = False
        end = LogEnd(source.name, float(rows["time"][-1])) if dated else None
        if values is not None:
            values[base : base + len(rows)] = rows["values"]
        if kind in ("none", "event"):  # Events become targets once all the units are known.
            known = rows["values"][:, predicted]
        else:
            known = _merged_targets(cache, part, rows, labels, kind, codes)[:, None]
        usable = np.isfinite(known[:, 0])
        # A forecast's target is only another reading.
        unfit = suspects.faulty(part.stretch, rows["values"]) & (
            ~usable | (kind in ("none", "event"))
        )
        faulty += int(unfit.sum())
        absurd = absurd_in(np.c_[rows["values"], known] if kind == "number" else rows["values"])
        if absurd.any():
            spoiled.update(np.flatnonzero(absurd.any(0)).tolist())
            unfit, absurd_rows = unfit | absurd.any(1), absurd_rows + int(absurd.any(1).sum())
        first = rows["first"] | unfit | np.r_[False, unfit[:-1]]
        if codes is not None:
            first = codes.starts(known[:, 0], first)
        ends, counts = window_ends(first, run, span, data.step)
        ends = ends[~unfit[ends]]
        ends = ends if kind in OPTIONAL else ends[usable[ends]]
        starts.append(base + ends - (span - 1))
        targets.append(known[ends])
        if len(ends):
            for each in (rows[: ends[-1] + 1], ends, targets[-1]):
                digest = zlib.crc32(each.tobytes(), digest)
        sources.append(np.full(len(ends), part.log, np.int32))
        base, run = base + len(rows), 0 if unfit[-1] else int(counts[-1])
        longest, labelled = max(longest, int(counts.max())), labelled + int(usable.sum())
    table = stored if values is None else MemoryTable(values)
    found: np.ndarray | None = np.concatenate(targets)
    classes: tuple[str, ...] = ()
    if spec.steps > 1:
        ahead = table.gather(np.concatenate(starts) + span - spec.steps, spec.steps)
        found = ahead[:, :, predicted].reshape(len(ahead), width * spec.steps)
    elif codes is not None:
        classes, found = _as_classes(np.concatenate(targets)[:, 0].astype(np.intp), codes.names)
    elif kind in OPTIONAL and not (data.target or data.labels):
        found = None
    windows = Windows(table, np.concatenate(starts), data.window, classes, found)
    events = codes.lengths() if codes else {}
    digest = zlib.crc32(repr((classes, codes and codes.names)).encode(), digest)
    names = tuple(columns[at] for at in sorted(spoiled))
    left_out = Fault(Code.ABSURD_ROWS, names, absurd_rows) if names else None
    return WindowIndex(
        windows, np.concatenate(sources), longest, labelled, digest, faulty, events, left_out
    )


def read_parts(cache: RowCache, parts: list[Part]) -> Iterator[tuple[Part, np.ndarray]]:
    for part in parts:
        rows = np.frombuffer(bytearray(cache.read(*part.stretch)), cache.dtype)
        rows["first"][0] = not part.continues
        yield part, rows


def _merged_targets(
    cache: RowCache,
    part: Part,
    rows: np.ndarray,
    labels: DeviceLabels,
    kind: Target,
    codes: ClassEvents | None,
) -> np.ndarray:
    """A row with no target takes that of a copy."""
    piece = part.stretch.piece
    targets = _targets(rows, cache.sources[piece.source], piece, labels, kind, codes)
    for offset, copy in part.copies:
        own, source = targets[offset : offset + copy.rows], cache.sources[copy.piece.source]
        if (blank := np.isnan(own)).any() and labels.classes_in(source, copy.piece):
            own[blank] = _targets(cache.read(*copy), source, copy.piece, labels, kind, codes)[blank]
    return targets


def _targets(
    rows: np.ndarray,
    source: CachedSource,
    piece: Piece,
    labels: DeviceLabels,
    kind: Target,
    codes: ClassEvents | None,
) -> np.ndarray:
    """Each row's number, or its class as a value of `codes`. A side file overrides a column."""

    def value_of(label: str) -> float:
        if codes is not None:
            return codes.code_of(label) if label else math.nan
        if kind == "tag":
            return tag_number(label)
        number = read_number(label)
        return number if number is not None and abs(number) < 1e38 else math.nan

    targets = rows["target"].copy()
    if codes is not None:
        known = np.array([*map(value_of, source.labels), math.nan], np.float32)
        targets = known[np.nan_to_num(targets, nan=-1).astype(np.intp)]
    times = rows["time"]
    for start, end, label in labels.spans(source, piece):
        targets[(times >= start - _TOLERANCE) & (times <= end + _TOLERANCE)] = value_of(label)
    return targets


def _as_classes(codes: np.ndarray, names: list[str]) -> tuple[tuple[str, ...], np.ndarray]:
    classes = sorted(names[code] for code in np.flatnonzero(np.bincount(codes)).tolist())
    places = {name: place for place, name in enumerate(classes)}
    return tuple(classes), np.array([places.get(name, -1) for name in names], np.int64)[codes]


def split(
    windows: Windows, sources: np.ndarray, spec: ExampleSpec, share: float
) -> tuple[Windows, Windows]:
    """The windows to train on, and a `share` to hold out. They have no row in common."""
    span, starts = spec.span, windows.starts
    choose = _some_lives if spec.hold_out == "unit" else _newest
    train, held = choose(windows, sources, spec, share)
    # Where one log is joined on to another, a window of either may reach into the other's tail.
    taken = np.r_[starts[held], np.inf]
    train &= taken[taken.searchsorted(starts - span, "right")] >= starts + span
    return windows.subset(train), windows.subset(held)


def _some_lives(
    windows: Windows, sources: np.ndarray, spec: ExampleSpec, share: float
) -> tuple[np.ndarray, np.ndarray]:
    """Whole lives, ended ones first. Of too few, a stretch: the last would be all of the wear."""
    held, count = np.zeros(len(windows), bool), round(share * len(windows))
    if count and windows.groups is not None and windows.targets is not None:
        lives = np.unique(windows.groups)
        ended = np.setdiff1d(lives, windows.groups[windows.targets[:, 0] < 0])
        if len(lives) >= _LEAST_LIVES:
            ranked = np.r_[ended, np.setdiff1d(lives, ended)]
            held = np.isin(windows.groups, ranked[: max(1, round(share * len(lives)))])
        else:
            first = int(lives[0]) % (len(windows) - count + 1)
            held[first : first + count] = True
    return ~held, held


def _newest(
    windows: Windows, sources: np.ndarray, spec: ExampleSpec, share: float
) -> tuple[np.ndarray, np.ndarray]:
    span, starts = spec.span, windows.starts
    strata = np.zeros(len(starts), np.int32)
    if spec.hold_out == "class" and windows.targets is not None:
        strata = windows.targets
    elif spec.hold_out == "source" and len(starts):
        # Each cut loses the windows that cross it, which is too many if the files are short.
        sizes = np.unique(sources, return_counts=True)[1]
        if median(sizes) * share >= max(1, span / spec.data.step):
            strata = sources
    train, held = np.ones(len(starts), bool), np.zeros(len(starts), bool)
    order = np.argsort(strata, kind="stable")
    for members in np.split(order, np.flatnonzero(np.diff(strata[order])) + 1):
        count = min(round(len(members) * share), len(members) - 1)
        if count > 0 and (clear := starts[members] + span <= starts[members[-count]]).any():
            train[members], held[members[-count:]] = clear, True
    return train, held
