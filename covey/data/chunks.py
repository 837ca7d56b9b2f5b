"""Cuts a log's bytes into the chunks that the store keeps, and knows them again by checksum."""

import contextlib
import gzip
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from covey.data.sources import CopyPoint, StoredSource
from covey.data.store import CHUNK_BYTES
from covey.logs.text import open_bytes, peek, read_bytes

_LEAD_BYTES = 512
_LEAST_HOLE = 16
_PADDING = b"\0 \t\r\n]}"
"""What a logger may write over as it adds rows: reserved space, or the end of a JSON array."""


def content_start(path: Path) -> int:
    """The size of the hole that a logger leaves if it writes on after its file was emptied."""
    start, size = 0, _LEAD_BYTES
    with open_bytes(path) as file:
        while (block := read_bytes(file, size)) and not block.strip(b"\0"):
            start, size = start + len(block), CHUNK_BYTES
    start += len(block) - len(block.lstrip(b"\0"))
    return start if start >= _LEAST_HOLE else 0


def lead_of(path: Path, start: int) -> int:
    return zlib.crc32(peek(path, start, _LEAD_BYTES))


def copy_points(
    source: StoredSource, path: Path, at: CopyPoint
) -> Iterator[tuple[CopyPoint, int, bytes]]:
    """Each chunk from `at` on, with its lines. The source is kept up to date with them."""
    if not at.number:
        source.hole = content_start(path)
        at = CopyPoint(offset=source.hole)
    for content in chunks_of(path, at.offset):
        lines = content.count(b"\n") or content.count(b"\r")
        if solid := content.rstrip(_PADDING):
            source.resume, source.length = at, at.offset + len(solid)
            source.checksum = zlib.crc32(solid, at.checksum)
            source.lines = at.line + (solid.count(b"\n") or solid.count(b"\r")) + 1
        yield at, lines, content
        checksum = zlib.crc32(content, at.checksum)
        at = CopyPoint(at.number + 1, at.offset + len(content), at.line + lines, checksum)


def holds_all_of(source: StoredSource, contents: Iterable[bytes]) -> bool:
    """Whether these bytes start with all of the source's."""
    checksum, left = 0, source.length - source.hole
    for content in contents if left > 0 else ():
        checksum, left = zlib.crc32(content[:left], checksum), left - len(content)
        if left <= 0:
            return checksum == source.checksum
    return False


def packed_lines(content: bytes, lines: int) -> bytes:
    """A chunk's first lines, as gzip."""
    *whole, rest = content.split(b"\n" if b"\n" in content else b"\r", lines)
    cut = len(content) - len(rest) * (len(whole) == lines)
    return gzip.compress(content[: cut + -cut % _width(content)], 1)


def _width(content: bytes) -> int:
    """The bytes of one character: in UTF-16 and UTF-32, a line end has NULs after it."""
    return 4 if b"\0\0" in content[:8] else 2 if b"\0" in content[:8] else 1


def chunks_of(path: Path, offset: int) -> Iterator[bytes]:
    """A file's unzipped bytes from `offset` on, cut at line ends where it has them."""
    pending = b""
    with open_bytes(path) as file, contextlib.suppress(EOFError, zlib.error, gzip.BadGzipFile):
        file.seek(offset)
        while fresh := file.read1(CHUNK_BYTES - len(pending)):
            pending += fresh
            if len(pending) == CHUNK_BYTES:
                cut = pending.rfind(b"\n") + 1 or pending.rfind(b"\r") + 1 or CHUNK_BYTES
                cut += -cut % _width(pending)
                yield pending[:cut]
                pending = pending[cut:]
    if pending:
        yield pending
