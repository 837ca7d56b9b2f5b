"""Large objects travel in chunks that the receiver asks for, a few at a time.

Asking is the credit: a sender never has more in flight than was asked for. Chunks are saved as
they come, so a transfer resumes after a dropped link or a restart.
"""

import hashlib

from covey.errors import GarbageError
from covey.state.records import Records
from covey.wire.fields import Blob, Ref
from covey.wire.messages import Chunk, Want

CHUNK_BYTES = 32 * 1024
INLINE_BYTES = 8 * 1024
WINDOW = 8
_FIRST_PATIENCE = 20.0  # One chunk takes 13 s at 20 kbit/s.
_MAX_PATIENCE = 320.0


def as_blob(data: bytes) -> Blob:
    return data if len(data) <= INLINE_BYTES else Ref(hashlib.sha256(data).digest(), len(data))


def size_of(blob: Blob | None) -> int:
    return blob.size if isinstance(blob, Ref) else len(blob or b"")


def chunk_count(size: int) -> int:
    return -(-size // CHUNK_BYTES)


def handle_of(ref: Ref) -> bytes:
    """How `Want` and `Chunk` name an object. The whole digest checks it at the end."""
    return ref.digest[:8]


def chunks_for(want: Want, data: bytes | None) -> list[Chunk]:
    if data is None:
        return [Chunk(want.digest, 0, b"")]
    pieces = {i: data[i * CHUNK_BYTES : (i + 1) * CHUNK_BYTES] for i in want.chunks[:WINDOW]}
    return [Chunk(want.digest, index, piece) for index, piece in pieces.items() if piece]


class Download:
    """One large object that is being fetched. Its chunks are stored as they come."""

    def __init__(self, records: Records, prefix: str, ref: Ref) -> None:
        self.ref = ref
        self.retry_at = 0.0
        self._records = records
        self._prefix = f"{prefix}{ref.digest.hex()}/"
        self._count = chunk_count(ref.size)
        saved = {int(key.removeprefix(self._prefix)) for key in records.names(self._prefix)}
        self._missing = dict.fromkeys(i for i in range(self._count) if i not in saved)
        self._asked: set[int] = set()
        self._patience = _FIRST_PATIENCE

    @property
    def complete(self) -> bool:
        return not self._missing

    def due(self, now: float) -> bool:
        """Whether the last request was met, or has timed out."""
        return not self._asked or now >= self.retry_at

    def want(self, seq: int, now: float) -> Want:
        if self._asked:
            self._patience = min(self._patience * 2, _MAX_PATIENCE)
        indexes = tuple(index for index, _ in zip(self._missing, range(WINDOW), strict=False))
        self._asked = set(indexes)
        self.retry_at = now + self._patience
        return Want(seq, handle_of(self.ref), indexes)

    def ask_again(self) -> None:
        """A link came back, so whatever was in flight is lost."""
        self._asked.clear()

    def add(self, chunk: Chunk, now: float) -> None:
        size = min(CHUNK_BYTES, self.ref.size - chunk.index * CHUNK_BYTES)
        if chunk.index in self._missing and len(chunk.data) == size:
            self._records.put_bytes(f"{self._prefix}{chunk.index}", chunk.data)
            del self._missing[chunk.index]
            self._asked.discard(chunk.index)
            self._patience = _FIRST_PATIENCE
            self.retry_at = now + self._patience

    def content(self) -> bytes:
        data = b"".join(self._records.need_bytes(f"{self._prefix}{i}") for i in range(self._count))
        if hashlib.sha256(data).digest() != self.ref.digest:
            raise GarbageError("a transfer does not match its hash")
        return data


def discard_chunks(records: Records, prefix: str, keep: tuple[Ref, ...] = ()) -> None:
    kept = tuple(f"{prefix}{ref.digest.hex()}/" for ref in keep)
    for key in records.names(prefix):
        if not key.startswith(kept):
            records.delete(key)
