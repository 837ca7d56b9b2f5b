"""The simulated devices' disks. Large records are kept once, and idle ones on the real disk."""

import itertools
import tempfile
from collections import OrderedDict, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from covey.errors import CoveyError
from covey.events import Save

RESIDENT_BYTES = 96 << 20
_LARGE = 2048
_LONGEST = 1 << 32


class SwapFile:
    """Byte strings in a file with no name, so that even `kill -9` leaves nothing behind.

    A *place* is an offset and a length in one number, and is all that one takes in memory.
    """

    def __init__(self) -> None:
        with _explaining_failure():
            self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._free: dict[int, list[int]] = defaultdict(list)
        """Offsets, by the room there."""
        self.size = 0

    def write(self, content: bytes) -> int:
        """Its place."""
        if free := self._free[room := _room_for(len(content))]:
            offset = free.pop()
        else:
            offset, self.size = self.size, self.size + room
        with _explaining_failure():
            self._file.seek(offset)
            rest = memoryview(content)
            while rest:
                rest = rest[self._file.write(rest) :]
        return offset * _LONGEST + len(content)

    def read(self, place: int) -> bytes:
        offset, length = divmod(place, _LONGEST)
        self._file.seek(offset)
        return self._file.read(length)

    def free(self, place: int) -> None:
        offset, length = divmod(place, _LONGEST)
        self._free[_room_for(length)].append(offset)

    def close(self) -> None:
        self._file.close()


def _room_for(length: int) -> int:
    """Up to a quarter more, so that there are few sizes, and a freed place is soon used again."""
    step = 1 << max(0, length.bit_length() - 3)
    return -(-length // step) * step


@contextmanager
def _explaining_failure() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CoveyError(
            f"can't keep idle devices' state on disk: {error.strerror}",
            "Free some space, or set TMPDIR to a folder on a larger disk.",
        ) from None


class BlobStore:
    """Byte strings by handle, in bounded memory. Equal ones, such as weights, are kept once."""

    def __init__(self) -> None:
        self.file = SwapFile()
        self._resident: OrderedDict[int, bytes] = OrderedDict()
        self._handles: dict[bytes, int] = {}
        self._holders: dict[int, int] = {}
        self._places: dict[int, int] = {}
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

    def get(self, handle: int) -> bytes:
        if handle in self._resident:
            self._resident.move_to_end(handle)
            return self._resident[handle]
        content = self.file.read(self._places[handle])
        if self._holders[handle] > 1:
            self._admit(handle, content)
        return content

    def release(self, handle: int) -> None:
        self._holders[handle] -= 1
        if not self._holders[handle]:
            del self._holders[handle]
            if handle in self._resident:
                self._forget(handle)
            if handle in self._places:
                self.file.free(self._places.pop(handle))

    def close(self) -> None:
        self.file.close()

    def _admit(self, handle: int, content: bytes) -> None:
        self._resident[handle], self._handles[content] = content, handle
        self.resident_bytes += len(content)
        while self.resident_bytes > RESIDENT_BYTES and len(self._resident) > 4:
            oldest = next(iter(self._resident))
            if oldest not in self._places:
                self._places[oldest] = self.file.write(self._resident[oldest])
            self._forget(oldest)

    def _forget(self, handle: int) -> None:
        content = self._resident.pop(handle)
        self.resident_bytes -= len(content)
        if self._handles.get(content) == handle:
            del self._handles[content]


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
