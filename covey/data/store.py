"""Parsed rows in SQLite, in pieces, with what is known of the files they came from.

A source's record is saved after its rows. After a crash, reading goes on from the last record
saved, and `truncate` first removes whatever rows were written beyond it.
"""

import json
import sqlite3
import threading
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from covey.data.sources import Source
from covey.errors import CoveyError, InputError

FORMAT = 1
_PIECE_BYTES = 1 << 16
_PIECE_OVERHEAD = 512
_SCHEMA = f"""
CREATE TABLE IF NOT EXISTS settings (text TEXT);
CREATE TABLE IF NOT EXISTS sources (id INTEGER PRIMARY KEY, record TEXT);
CREATE TABLE IF NOT EXISTS pieces (id INTEGER PRIMARY KEY AUTOINCREMENT, record TEXT, rows BLOB);
PRAGMA user_version = {FORMAT};
"""


class Piece(NamedTuple):
    id: int
    source: int
    first: int
    """Its first row's index among its source's."""
    rows: int
    start: float
    end: float
    classes: tuple[str, ...]


class Store:
    """Hold `lock` around every use that may meet another thread's."""

    def __init__(self, folder: Path | None, settings: str, channels: int, span: int) -> None:
        fields = [("time", "f8"), ("target", "f4"), ("values", "f4", (channels,)), ("first", "?")]
        self.dtype = np.dtype(fields)
        self.lock = threading.RLock()
        self._piece_rows = max(_PIECE_BYTES // self.dtype.itemsize, min(span, 1 << 13))
        self.sources: dict[int, Source] = {}
        self.pieces: dict[int, list[Piece]] = defaultdict(list)
        """By source, in order."""
        self.size = 0
        self.version = 0
        """Counts changes to the rows."""
        self._db = _connect(None)
        try:
            self._open(folder, settings)
        except (sqlite3.DatabaseError, ValueError, msgspec.DecodeError) as error:
            if folder is None or isinstance(error, sqlite3.OperationalError):
                raise
            self._db.close()
            for damaged in folder.glob("rows.db*"):
                damaged.unlink()
            self._open(folder, settings)

    def _open(self, folder: Path | None, settings: str) -> None:
        self._db = db = _connect(folder)
        if (found := db.execute("PRAGMA user_version").fetchone()[0]) > FORMAT:
            raise InputError(
                f"{folder} was written by a newer Covey (format {found}, not {FORMAT})",
                "Upgrade Covey, or delete that folder to read the logs again.",
            )
        db.executescript(_SCHEMA)
        if db.execute("SELECT text FROM settings").fetchall() != [(settings,)]:
            for table in ("settings", "sources", "pieces"):
                db.execute(f"DELETE FROM {table}")
            db.execute("INSERT INTO settings VALUES (?)", (settings,))
            db.commit()
        sources = db.execute("SELECT id, record FROM sources")
        self.sources = {id: msgspec.convert(json.loads(text), Source) for id, text in sources}
        records = db.execute("SELECT id, record FROM pieces ORDER BY id")
        pieces = [msgspec.convert([id, *json.loads(text)], Piece) for id, text in records]
        for piece in pieces:
            self.pieces[piece.source].append(piece)
        self.size = sum(map(self._cost, pieces))
        self._last_id = max(self.sources, default=0)

    def close(self) -> None:
        self._db.close()

    __del__ = close

    def new_source(self, name: str) -> Source:
        self._last_id += 1
        self.sources[self._last_id] = Source(self._last_id, name)
        return self.sources[self._last_id]

    def save(self, source: Source) -> None:
        # The standard library's JSON keeps a file name that is not valid Unicode.
        record = json.dumps(msgspec.to_builtins(source))
        self._db.execute("REPLACE INTO sources VALUES (?, ?)", (source.id, record))

    def commit(self) -> None:
        self._db.commit()

    def forget(self, source: Source) -> None:
        self.truncate(source, 0)
        self._db.execute("DELETE FROM sources WHERE id = ?", (source.id,))
        del self.sources[source.id], self.pieces[source.id]

    def truncate(self, source: Source, rows: int) -> None:
        pieces = self.pieces[source.id]
        while pieces and pieces[-1].first >= rows:
            self._delete(pieces.pop())
        if pieces and pieces[-1].first + pieces[-1].rows > rows:
            last = pieces[-1]
            self._put(source, last.first, self.read(last)[: rows - last.first], last)

    def append(self, source: Source, at: int, rows: np.ndarray) -> None:
        """Add rows to a source that has had `at` so far."""
        packed = np.empty(len(rows), self.dtype)
        for name in self.dtype.names or ():
            packed[name] = rows[name]
        pieces = self.pieces[source.id]
        last = pieces[-1] if pieces else None
        if last and last.first + last.rows == at and last.rows < self._piece_rows:
            room = self._piece_rows - last.rows
            joined = np.frombuffer(self.read(last).tobytes() + packed[:room].tobytes(), self.dtype)
            self._put(source, last.first, joined, last)
            packed, at = packed[room:], at + room
        for start in range(0, len(packed), self._piece_rows):
            self._put(source, at + start, packed[start : start + self._piece_rows], None)

    def read(self, piece: Piece, start: int = 0, stop: int | None = None) -> np.ndarray:
        size = self.dtype.itemsize
        try:
            with self._db.blobopen("pieces", "rows", piece.id, readonly=True) as blob:
                blob.seek(start * size)
                raw = blob.read(((piece.rows if stop is None else stop) - start) * size)
        except sqlite3.DatabaseError as error:
            raise CoveyError(
                f"stored rows can't be read ({error})",
                "Windows last until the next refresh. If the disk failed, delete the store.",
            ) from None
        return np.frombuffer(raw, self.dtype)

    def evict(self, size: float, classes_of: Callable[[Piece], Collection[str]]) -> None:
        """Shrink to `size` bytes, always by the oldest piece of the class that takes the most.

        A piece belongs to the rarest class in it. Unlabelled rows count as a class.
        """
        pieces = sorted(piece for pieces in self.pieces.values() for piece in pieces)
        classes = [classes_of(piece) or ("",) for piece in pieces]
        seen = Counter(name for names in classes for name in names)
        queues: dict[str, deque[Piece]] = defaultdict(deque)
        shares: Counter[str] = Counter()
        for piece, names in zip(pieces, classes, strict=True):
            rarest = min(names, key=lambda name: (seen[name], name))
            queues[rarest].append(piece)
            shares[rarest] += self._cost(piece)
        while self.size > size:
            largest = max(shares, key=lambda name: shares[name])
            piece = queues[largest].popleft()
            shares[largest] -= self._cost(piece)
            self.pieces[piece.source].remove(piece)
            self._delete(piece)

    def _put(self, source: Source, first: int, rows: np.ndarray, old: Piece | None) -> None:
        codes = rows["target"][np.isfinite(rows["target"])] if source.labels else np.zeros(0)
        present = np.flatnonzero(np.bincount(codes.astype(np.intp))).tolist()
        span = float(rows["time"].min()), float(rows["time"].max())
        record = (source.id, first, len(rows), *span, tuple(source.labels[at] for at in present))
        values = (old.id if old else None, json.dumps(record), rows.tobytes())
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


def _connect(folder: Path | None) -> sqlite3.Connection:
    if folder is None:
        return sqlite3.connect(":memory:", check_same_thread=False)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "rows.db").touch(0o600)  # It holds raw readings.
    db = sqlite3.connect(folder / "rows.db", check_same_thread=False)
    # Auto-vacuum keeps a page map, with which a read jumps straight to the middle of a piece.
    pragmas = ("auto_vacuum = INCREMENTAL", "journal_mode = WAL", "synchronous = NORMAL")
    for pragma in (
        *pragmas,
        "cache_size = -256",
        "journal_size_limit = 4194304",
        "secure_delete = FAST",
    ):
        db.execute(f"PRAGMA {pragma}")
    return db
