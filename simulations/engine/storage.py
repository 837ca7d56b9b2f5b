"""The simulated devices' disks. Large records are kept once, and idle ones on the real disk."""

import itertools
import sqlite3
from collections import OrderedDict

from covey.errors import CoveyError
from covey.events import Save

RESIDENT_BYTES = 96 << 20
_LARGE = 2048


class BlobStore:
    """Byte strings by handle, in bounded memory. Equal ones, such as weights, are kept once."""

    def __init__(self) -> None:
        # SQLite unlinks a nameless database at once, so even `kill -9` leaves nothing behind.
        self._db = sqlite3.connect("", isolation_level=None)
        self._db.executescript(
            "PRAGMA page_size = 16384; PRAGMA journal_mode = OFF; PRAGMA secure_delete = OFF;"
            "CREATE TABLE contents (handle INTEGER PRIMARY KEY, content BLOB)"
        )
        self._resident: OrderedDict[int, bytes] = OrderedDict()
        self._handles: dict[bytes, int] = {}
        self._holders: dict[int, int] = {}
        self._on_disk: set[int] = set()
        self._next = itertools.count()
        self.resident_bytes = 0

    def add(self, content: bytes) -> int:
        """A handle to the content. Each call needs its own `release`."""
        handle = self._handles.get(content)
        if handle is None:
            handle = next(self._next)
            self._admit(handle, content)
        else:
            self._resident.move_to_end(handle)
        self._holders[handle] = self._holders.get(handle, 0) + 1
        return handle

    def add_cold(self, content: bytes) -> int:
        """As `add`, but straight to disk: for what will not be needed soon."""
        handle = next(self._next)
        self._holders[handle] = 1
        self._write(handle, content)
        return handle

    def get(self, handle: int) -> bytes:
        if handle in self._resident:
            self._resident.move_to_end(handle)
            return self._resident[handle]
        row = self._run("SELECT content FROM contents WHERE handle = ?", handle).fetchone()
        if self._holders[handle] > 1:
            self._admit(handle, row[0])
        return bytes(row[0])

    def release(self, handle: int) -> None:
        self._holders[handle] -= 1
        if not self._holders[handle]:
            del self._holders[handle]
            if handle in self._resident:
                self._forget(handle)
            if handle in self._on_disk:
                self._on_disk.remove(handle)
                self._run("DELETE FROM contents WHERE handle = ?", handle)

    def close(self) -> None:
        self._db.close()

    def _admit(self, handle: int, content: bytes) -> None:
        self._resident[handle], self._handles[content] = content, handle
        self.resident_bytes += len(content)
        while self.resident_bytes > RESIDENT_BYTES and len(self._resident) > 4:
            oldest = next(iter(self._resident))
            if oldest not in self._on_disk:
                self._write(oldest, self._resident[oldest])
            self._forget(oldest)

    def _forget(self, handle: int) -> None:
        content = self._resident.pop(handle)
        self.resident_bytes -= len(content)
        if self._handles.get(content) == handle:
            del self._handles[content]

    def _write(self, handle: int, content: bytes) -> None:
        self._run("INSERT INTO contents VALUES (?, ?)", handle, content)
        self._on_disk.add(handle)

    def _run(self, statement: str, *values: object) -> sqlite3.Cursor:
        try:
            return self._db.execute(statement, values)
        except sqlite3.Error as error:
            raise CoveyError(
                f"can't keep idle devices' state on disk: {error}",
                "Free some space, or set TMPDIR to a folder on a larger disk.",
            ) from None


class DeviceDisk:
    """One device's records, as a `Store`. The large ones are in a shared `BlobStore`."""

    __slots__ = "_blobs", "_rows"

    def __init__(self, blobs: BlobStore) -> None:
        self._blobs = blobs
        self._rows: dict[str, bytes | int] = {}

    def get(self, key: str) -> bytes | None:
        row = self._rows.get(key)
        return self._blobs.get(row) if isinstance(row, int) else row

    def names(self, prefix: str) -> list[str]:
        return sorted(key for key in self._rows if key.startswith(prefix))

    def apply(self, save: Save) -> None:
        rows = self._rows
        for key, value in save.writes.items():
            old = rows.pop(key, None)
            if value is not None:
                rows[key] = value if len(value) < _LARGE else self._blobs.add(value)
            if isinstance(old, int):
                self._blobs.release(old)

    def wipe(self) -> None:
        self.apply(Save(dict.fromkeys(self._rows)))
