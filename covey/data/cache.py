"""One view's rows in SQLite: a job's channels, cleaned and resampled, ready to cut into windows.

It is only a cache of the store of readings, and may be deleted whenever it is not open. Each set
of reading settings has its own file. A source's record is saved after its rows: after a crash,
reading goes on from the last record, and `truncate` first removes any rows beyond it.
"""

import contextlib
import hashlib
import itertools
import json
import sqlite3
import zlib
from collections import defaultdict
from collections.abc import Callable, Collection
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from covey.conventions import Conventions
from covey.data.disk import (
    LABELLED,
    READ_ERRORS,
    DamageError,
    check_structure,
    connect,
    eviction_order,
    from_json,
    is_damage,
    to_json,
)
from covey.errors import CoveyError
from covey.logs.files import Stamp

FORMAT = 5
_PIECE_BYTES = 1 << 16
_PIECE_OVERHEAD = 512
_SCHEMA = """
CREATE TABLE IF NOT EXISTS sources (id INTEGER PRIMARY KEY, record TEXT);
CREATE TABLE IF NOT EXISTS pieces (id INTEGER PRIMARY KEY AUTOINCREMENT, record TEXT, rows BLOB);
"""


class CachedSource(msgspec.Struct, eq=False):
    """What a view has made of one source in the store, and how far it has read it."""

    id: int
    name: str
    folder: str = ""
    present: bool = True
    stamp: Stamp | None = None
    edition: int = 0
    """With `stamp`, the version of the log that was read."""
    saved: bytes | None = None
    """The reader's progress."""
    line: int = 0
    """How many payloads, or migrated rows, have been read."""
    rows: int = 0
    """How many rows they gave, whether or not those are still cached."""
    dropped: int = 0
    """How many of them were removed for lack of room."""
    dropped_classes: dict[str, tuple[int, int]] = {}
    """The lines between which the removed rows of each class lay."""
    suspect: list[tuple[int, int]] = []
    """The ranges of rows that came while a sensor was faulty."""
    part_of: int | None = None
    """The source of payloads of which this is one group."""
    superseded: bool = False
    """Whether the file was edited, so that its new content is used in place of this."""
    revised: tuple[float, float] | None = None
    """Or if that replaces only some of this, their span of time."""
    restored: bool = False
    """Whether it was read from the store, which may hold less of it than its file does."""
    labels: list[str] = []
    start: float | None = None
    end: float | None = None
    """With `start`, the span of a source with dates."""
    zoned: bool = False
    own_clock: bool = False
    """Whether its times were logged, and are not row numbers or times of arrival."""
    conventions: Conventions = Conventions()
    date_order: str | None = None
    notes: list[str] = []
    skipped: int = 0
    """How many of its lines or payloads may have held readings, but could not be read."""
    error: tuple[str, str] | None = None
    ambiguous: bool = False
    partners: dict[str, str] = {}
    """The version that was read of each log that is joined to it."""
    unmatched: bool = False
    """Whether it has only some of the channels, so that a new log may have the rest."""

    @property
    def dated(self) -> bool:
        return self.own_clock and self.start is not None


class LineRange(NamedTuple):
    """The lines of a source that some rows came from. It may be wider than they need."""

    since: int
    until: int


class Piece(NamedTuple):
    """A run of one source's rows that is kept, and removed, as a whole."""

    id: int
    source: int
    first: int
    """Its first row's index among its source's."""
    rows: int
    start: float
    end: float
    classes: tuple[str, ...]
    lines: LineRange
    checksum: int
    """Of its rows, less their targets."""
    crc: int = 0
    """Of its bytes."""


def cached_row_type(channels: int) -> np.dtype:
    """The fields of `row_type` that are kept. A recording's first row has its group as its mark."""
    fields = [("time", "f8"), ("target", "f4"), ("mark", "u4"), ("values", "f4", (channels,))]
    return np.dtype([*fields, ("first", "?")])


class RowCache:
    """The rows of one view, in `folder` or else in memory. Use it from one thread at a time."""

    def __init__(self, folder: Path | None, settings: str, channels: int, span: int) -> None:
        self.dtype = cached_row_type(channels)
        self._piece_rows = max(_PIECE_BYTES // self.dtype.itemsize, min(span, 1 << 13))
        self._evicted = False
        self.damaged = False
        """Whether a read has met damage, so that it must be opened again."""
        self.started_afresh: Path | None = None
        """Its file, if that was damaged when it was opened."""
        self.version = 0
        """Counts changes to the rows, and to the paths of their sources."""
        self._db = sqlite3.connect(":memory:", check_same_thread=False)
        if folder is None:
            self.reload()
            return
        key = hashlib.sha256(f"{FORMAT} {settings}".encode()).hexdigest()[:16]
        # A refresh moves rows, so two open datasets never share a file, even with equal settings.
        paths = (folder / f"{key}-{slot}.db" for slot in itertools.count())
        path = next(paths)
        while not self._open(path):
            path = next(paths)
        _remove_unused(folder)

    def _open(self, path: Path) -> bool:
        """Returns False if the file is in use. A damaged one starts afresh."""
        try:
            if path.exists() and not path.stat().st_size:
                raise DamageError
            self._db = connect(path, cache=True)
            self.reload()
            check_structure(self._db)
            for piece in itertools.chain(*self.pieces.values()):
                self._read(piece, 0, piece.rows)
        except READ_ERRORS as error:
            self.close()
            if _is_busy(error):
                return False
            if self.started_afresh or not is_damage(error):
                if not path.stat().st_size:  # The disk is full, and it would look damaged later.
                    _unlink(path)
                raise
            _unlink(path)
            self.started_afresh = path
            return self._open(path)
        return True

    def reload(self) -> None:
        """Go back to what was last committed."""
        db = self._db
        db.rollback()
        db.executescript(_SCHEMA)
        sources = db.execute("SELECT id, record FROM sources")
        self.sources = {id: from_json(text, CachedSource) for id, text in sources}
        records = db.execute("SELECT id, record FROM pieces ORDER BY id")
        pieces = [msgspec.convert([id, *json.loads(text)], Piece) for id, text in records]
        self.pieces: dict[int, list[Piece]] = defaultdict(list)
        """By source, in order."""
        for piece in pieces:
            self.pieces[piece.source].append(piece)
        self.size = sum(map(self._cost, pieces))
        self.version += 1

    def close(self) -> None:
        self._db.close()

    __del__ = close

    def save(self, source: CachedSource) -> None:
        self._db.execute("REPLACE INTO sources VALUES (?, ?)", (source.id, to_json(source)))

    def move(self, source: CachedSource, name: str, folder: str, present: bool) -> None:
        """Its path may give its rows their order and their label."""
        source.name, source.folder, source.present = name, folder, present
        self.save(source)
        self.version += 1

    def commit(self) -> None:
        self._db.commit()
        if self._evicted:
            self._evicted = False
            self._db.executescript("PRAGMA incremental_vacuum")

    def forget(self, source: CachedSource) -> None:
        self.truncate(source, 0)
        self._db.execute("DELETE FROM sources WHERE id = ?", (source.id,))
        del self.sources[source.id], self.pieces[source.id]

    def truncate(self, source: CachedSource, rows: int) -> None:
        pieces, source.rows = self.pieces[source.id], rows
        while pieces and pieces[-1].first >= rows:
            self._delete(pieces.pop())
        if pieces and pieces[-1].first + pieces[-1].rows > rows:
            last = pieces[-1]
            self._put(source, last.first, self.read(last)[: rows - last.first], last.lines, last)

    def append(self, source: CachedSource, rows: np.ndarray, lines: LineRange) -> None:
        at, source.rows = source.rows, source.rows + len(rows)
        packed = np.empty(len(rows), self.dtype)
        for name in self.dtype.names or ():
            packed[name] = rows[name]
        packed["mark"] = np.where(rows["first"], rows["group"], rows["mark"])
        pieces = self.pieces[source.id]
        last = pieces[-1] if pieces else None
        if last and last.first + last.rows == at and last.rows < self._piece_rows:
            room = self._piece_rows - last.rows
            joined = np.frombuffer(self.read(last).tobytes() + packed[:room].tobytes(), self.dtype)
            self._put(source, last.first, joined, LineRange(last.lines.since, lines.until), last)
            packed, at = packed[room:], at + room
        for start in range(0, len(packed), self._piece_rows):
            self._put(source, at + start, packed[start : start + self._piece_rows], lines, None)

    def read(self, piece: Piece, start: int = 0, stop: int | None = None) -> np.ndarray:
        try:
            return self._read(piece, start, piece.rows if stop is None else stop)
        except sqlite3.DatabaseError as error:
            self.damaged |= is_damage(error)
            raise CoveyError(
                f"cached rows can't be read ({error})",
                "Windows last until the next refresh, which also builds a damaged cache again.",
            ) from None

    def _read(self, piece: Piece, start: int, stop: int) -> np.ndarray:
        size = self.dtype.itemsize
        with self._db.blobopen("pieces", "rows", piece.id, readonly=True) as blob:
            blob.seek(start * size)
            raw = blob.read((stop - start) * size)
        if stop - start == piece.rows and zlib.crc32(raw) != piece.crc:
            raise DamageError("they are not as they were written")
        return np.frombuffer(raw, self.dtype)

    def evict(self, size: float, classes_of: Callable[[Piece], Collection[str] | None]) -> None:
        """Shrink to `size` bytes, keeping labels, rare classes and recent rows."""
        pieces = sorted(piece for pieces in self.pieces.values() for piece in pieces)
        touched, self._evicted = set(), True
        for piece in eviction_order(pieces, classes_of, self._cost, size):
            if self.size <= size:
                break
            self.pieces[piece.source].remove(piece)
            self._delete(piece)
            touched.add(source := self.sources[piece.source])
            classes = classes_of(piece)
            source.dropped += 0 if classes is None else piece.rows
            for name in classes or ():
                lines = (*source.dropped_classes.get(name, ()), *piece.lines)
                source.dropped_classes[name] = min(lines), max(lines)
        for source in touched:
            self.save(source)

    def _put(
        self,
        source: CachedSource,
        first: int,
        rows: np.ndarray,
        lines: LineRange,
        old: Piece | None,
    ) -> None:
        targets = rows["target"][np.isfinite(rows["target"])]
        classes = (LABELLED,) * bool(len(targets))
        if source.labels:
            present = np.flatnonzero(np.bincount(targets.astype(np.intp))).tolist()
            classes = tuple(source.labels[at] for at in present)
        span = float(rows["time"].min()), float(rows["time"].max())
        checksum = zlib.crc32(b"".join(rows[name].tobytes() for name in ("time", "mark", "values")))
        raw = rows.tobytes()
        record = (source.id, first, len(rows), *span, classes, lines, checksum, zlib.crc32(raw))
        values = (old.id if old else None, json.dumps(record), raw)
        id = self._db.execute("REPLACE INTO pieces VALUES (?, ?, ?)", values).lastrowid
        pieces = self.pieces[source.id]
        if old:
            self.size -= self._cost(pieces.pop())
        pieces.append(Piece(id or 0, *record))
        self.size += self._cost(pieces[-1])
        self.version += 1

    def _delete(self, piece: Piece) -> None:
        self._db.execute("DELETE FROM pieces WHERE id = ?", (piece.id,))
        self.size -= self._cost(piece)
        self.version += 1

    def _cost(self, piece: Piece) -> int:
        return piece.rows * self.dtype.itemsize + _PIECE_OVERHEAD


def _remove_unused(folder: Path) -> None:
    """Delete the caches that are not open, but for the newest: its job may be opened next."""
    unused = []
    for path in folder.glob("*.db"):
        with contextlib.suppress(OSError):
            modified = max(file.stat().st_mtime_ns for file in folder.glob(f"{path.name}*"))
            try:
                connect(path, cache=True).close()
            except READ_ERRORS as error:
                if _is_busy(error):
                    continue
            unused.append((modified, path))
    for _, path in sorted(unused)[:-1]:
        _unlink(path)


def _is_busy(error: Exception) -> bool:
    return getattr(error, "sqlite_errorcode", 0) == sqlite3.SQLITE_BUSY


def _unlink(path: Path) -> None:
    for suffix in ("-wal", ""):
        Path(f"{path}{suffix}").unlink(missing_ok=True)
