"""What the store of readings and its caches share: their SQLite files, and what goes when full."""

import json
import sqlite3
import zlib
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

import msgspec

from covey.errors import CoveyError
from covey.state.files import make_folder

Item = TypeVar("Item")

READ_ERRORS = sqlite3.Error, ValueError, TypeError, LookupError, msgspec.DecodeError
"""What reading one of these files may raise. `is_damage` tells the file's fault from the disk's."""
# A schema with zeros in it can still parse, and then lacks a table, a column or an index.
_DAMAGE_CODES = (
    sqlite3.SQLITE_CORRUPT,
    sqlite3.SQLITE_NOTADB,
    sqlite3.SQLITE_ERROR,
    sqlite3.SQLITE_CONSTRAINT,
)

LABELLED = "\0"
"""Stands for a class in rows that have a numeric target, or labels that are not at hand."""
_NEWEST_SHARE = 0.05

_PRAGMAS = (
    # Auto-vacuum keeps a page map, with which a read jumps straight to the middle of a blob.
    "auto_vacuum = INCREMENTAL",
    "journal_mode = WAL",
    "cache_size = -256",
    "journal_size_limit = 4194304",
    "secure_delete = FAST",
)


class DroppedRows(msgspec.Struct, frozen=True):
    """What a device has had no room for."""

    removed: int = 0
    """Readings that its store has deleted for good."""
    labelled: int = 0
    """How many of those were in stretches that had labels."""
    unused: int = 0
    """Rows that the job's view has left out."""

    @property
    def text(self) -> str:
        removed = f"{self.removed:,} readings were removed ({self.labelled:,} among labelled ones)"
        unused = f"{self.unused:,} rows are not trained on"
        lost = " and ".join([removed] * bool(self.removed) + [unused] * bool(self.unused))
        return lost and f"its store of readings is full: {lost}. To keep more, raise data.store_mb."


class DamageError(sqlite3.DatabaseError):
    """Raised for damage that SQLite reads without an error of its own."""

    sqlite_errorcode = sqlite3.SQLITE_CORRUPT


def is_damage(error: Exception) -> bool:
    if not isinstance(error, sqlite3.Error):
        return isinstance(error, READ_ERRORS)
    return getattr(error, "sqlite_errorcode", 0) & 0xFF in _DAMAGE_CODES


def check_structure(db: sqlite3.Connection) -> None:
    """It reads the whole file."""
    if (found := db.execute("PRAGMA integrity_check(1)").fetchone()[0]) != "ok":
        raise DamageError(found)


def unpacked(packed: bytes) -> bytes:
    try:
        return zlib.decompress(packed, wbits=31)  # Unlike `gzip`, it takes no zeros for padding.
    except (zlib.error, TypeError):
        raise DamageError("a chunk is not as it was written") from None


def connect(path: Path, cache: bool = False) -> sqlite3.Connection:
    """A commit is on the disk when it returns, unless the file is only a `cache`.

    A connection to a cache is refused at once while there is another.
    """
    own = ("locking_mode = EXCLUSIVE", "synchronous = NORMAL") if cache else ("synchronous = FULL",)
    make_folder(path.parent)
    if not path.exists():
        path.touch(0o600)  # It holds raw readings.
    db = sqlite3.connect(path, timeout=0 if cache else 5, check_same_thread=False)
    db.text_factory = bytes.decode  # The default's error for damaged text has no code.
    try:
        for pragma in (*own, *_PRAGMAS):
            db.execute(f"PRAGMA {pragma}")
    except READ_ERRORS:
        db.close()
        raise
    return db


def to_json(record: object) -> str:
    """Unlike msgspec's JSON, the standard library's keeps a file name that is not valid Unicode."""
    return json.dumps(msgspec.to_builtins(record))


def from_json(text: str | bytes, kind: type[Item]) -> Item:
    return msgspec.convert(json.loads(text), kind, str_keys=True)


def disk_error(folder: Path | None, error: sqlite3.Error | OSError) -> CoveyError:
    cause = error.strerror if isinstance(error, OSError) else error
    return CoveyError(
        f"can't keep readings in {folder or 'memory'}: {cause}",
        "Check the free disk space and permissions.",
    )


def eviction_order(
    items: Sequence[Item],
    classes_of: Callable[[Item], Collection[str] | None],
    cost_of: Callable[[Item], int],
    room: float,
) -> Iterator[Item]:
    """The items, given oldest first, in the order in which to remove them.

    Those whose classes are None go first, and then those with no class. A little of the `room` is
    kept for the newest of these, as their labels may be yet to come. After them, it is always the
    oldest of the class that takes the most room. An item belongs to the rarest class in it.
    """
    found = list(zip(items, map(classes_of, items), strict=True))
    yield from (item for item, names in found if names is None)
    unlabelled = deque(item for item, names in found if names is not None and not names)
    size = sum(map(cost_of, unlabelled))
    while size > _NEWEST_SHARE * room:
        size -= cost_of(unlabelled[0])
        yield unlabelled.popleft()
    rest = [(item, names) for item, names in found if names]
    seen = Counter(name for _, names in rest for name in names)
    queues: dict[str, deque[Item]] = defaultdict(deque)
    shares: Counter[str] = Counter()
    for item, names in rest:
        rarest = min(names, key=lambda name: (seen[name], name))
        queues[rarest].append(item)
        shares[rarest] += cost_of(item)
    for _ in rest:
        largest = max(shares, key=lambda name: shares[name])
        item = queues[largest].popleft()
        shares[largest] -= cost_of(item)
        yield item
    yield from unlabelled
