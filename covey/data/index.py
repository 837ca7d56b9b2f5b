"""Lists the windows in the cache with their targets, and splits off those to hold out."""

import math
import zlib
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from covey.data.cache import CachedSource, CachedTable, Piece, RowCache
from covey.data.events import ClassEvents
from covey.data.labels import Labels
from covey.data.rows import OPTIONAL, ExampleSpec, Target, tag_number, window_ends
from covey.data.sources import TOPIC
from covey.data.view import MemoryTable, Windows
from covey.logs.files import natural_order
from covey.logs.frame import median
from covey.logs.numbers import read_number

_TOLERANCE = 1e-6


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
    pieces: list[Piece]
    """The windows' table, in order."""
    events: dict[str, Counter[int]]
    """For each class, with a window or not: how many of its events have each number of rows."""


def build_index(
    cache: RowCache,
    among: Iterable[CachedSource],
    labels: Labels,
    spec: ExampleSpec,
    memory_bytes: float,
) -> WindowIndex:
    """Values are copied into memory if they come to no more than `memory_bytes`."""
    data, kind, span = spec.data, spec.target, spec.span
    # Where no dates say otherwise, the sensor topic has the newest rows.
    order = sorted(
        among, key=lambda s: (s.start or 0, s.name == TOPIC, natural_order(s.name), s.id)
    )
    numbers = {source.id: -1 if source.name == TOPIC else at for at, source in enumerate(order)}
    pieces = [piece for source in order for piece in cache.pieces[source.id]]
    shape = (sum(piece.rows for piece in pieces), len(data.channels))
    values = np.empty(shape, np.float32) if 4 * math.prod(shape) <= memory_bytes else None
    predicted = (
        [data.channels.index(data.target)] if kind == "none" and data.target else slice(None)
    )
    width = len(data.channels) if kind == "none" and not data.target else 1
    codes = ClassEvents() if kind == "class" else None
    starts, sources = [np.zeros(0, np.int64)], [np.zeros(0, np.int32)]
    targets = [np.zeros((0, width), np.float32)]
    base = run = longest = labelled = digest = 0
    for piece, rows in cache.read_all(pieces):
        if values is not None:
            values[base : base + piece.rows] = rows["values"]
        first = rows["first"]
        if kind == "none":
            known = rows["values"][:, predicted]
        else:
            source = cache.sources[piece.source]
            known = _targets(rows, source, piece, labels, kind, codes)[:, None]
        usable = np.isfinite(known[:, 0])
        if codes is not None:
            first = codes.starts(known[:, 0], first)
        ends, counts = window_ends(first, run, span, data.step)
        ends = ends if kind in OPTIONAL else ends[usable[ends]]
        starts.append(base + ends - (span - 1))
        targets.append(known[ends])
        if len(ends):
            for part in (rows[: ends[-1] + 1], ends, targets[-1]):
                digest = zlib.crc32(part.tobytes(), digest)
        sources.append(np.full(len(ends), numbers[piece.source], np.int32))
        base, run = base + piece.rows, int(counts[-1])
        longest, labelled = max(longest, int(counts.max())), labelled + int(usable.sum())
    table = CachedTable(cache, pieces) if values is None else MemoryTable(values)
    found: np.ndarray | None = np.concatenate(targets)
    classes: tuple[str, ...] = ()
    if codes is not None:
        classes, found = _as_classes(np.concatenate(targets)[:, 0].astype(np.intp), codes.names)
    elif kind in OPTIONAL and not (data.target or data.labels):
        found = None
    windows = Windows(table, np.concatenate(starts), data.window, classes, found)
    events = codes.lengths() if codes else {}
    digest = zlib.crc32(repr((classes, sorted(events))).encode(), digest)
    return WindowIndex(windows, np.concatenate(sources), longest, labelled, digest, pieces, events)


def _targets(
    rows: np.ndarray,
    source: CachedSource,
    piece: Piece,
    labels: Labels,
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


def split(index: WindowIndex, spec: ExampleSpec, share: float) -> tuple[Windows, Windows]:
    """The windows to train on, and the newest `share` to hold out. They have no row in common."""
    windows, span, starts = index.windows, spec.span, index.windows.starts
    strata = np.zeros(len(starts), np.int32)
    if spec.hold_out == "class" and windows.targets is not None:
        strata = windows.targets
    elif spec.hold_out == "source" and len(starts):
        # Each cut loses the windows that cross it, which is too many if the files are short.
        sizes = np.unique(index.sources, return_counts=True)[1]
        if median(sizes) * share >= max(1, span / spec.data.step):
            strata = index.sources
    train, held = np.ones(len(starts), bool), np.zeros(len(starts), bool)
    order = np.argsort(strata, kind="stable")
    for members in np.split(order, np.flatnonzero(np.diff(strata[order])) + 1):
        count = min(round(len(members) * share), len(members) - 1)
        if count > 0 and (clear := starts[members] + span <= starts[members[-count]]).any():
            train[members], held[members[-count:]] = clear, True
    return windows.subset(train), windows.subset(held)
