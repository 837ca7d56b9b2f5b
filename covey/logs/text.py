"""Turns a file's bytes into blocks of whole UTF-8 lines, from any byte offset."""

import codecs
import contextlib
import functools
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from covey.encoding import find_encoding
from covey.errors import InputError
from covey.logs import database, workbook
from covey.logs.failures import UnopenedLog
from covey.logs.limits import (
    MAX_LINE_BYTES,
    TOO_LONG,
    line_too_long,
    most_unpacked,
    unpacks_too_far,
)

BLOCK_BYTES = 1 << 18
bytes_read = 0
"""By this process so far, for a progress line."""

_SAMPLE_BYTES = 64
_HEAD_BYTES = 1 << 13
_MOST_LONG_LINES = 8
_NULS = bytes(8)
"""More in a row than any encoding of text has."""
_ARCHIVES = (b"PK\3\4", b"\xd0\xcf\x11\xe0", b"BZh9", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd")
_CONTROL = bytes([*range(1, 9), *range(14, 26), *range(28, 32)])
_NO_SURROGATES = bytes.maketrans(bytes(range(0xD8, 0xE0)), b"?" * 8)
_ASCII_RUN = re.compile(rb"[\0-\x7f]+")
_COLOUR = re.compile(rb"\x1b\[[0-9;]*m")
_cached_encoding = functools.lru_cache(maxsize=16)(find_encoding)


class SkippedText(NamedTuple):
    """A line of a block that was left blank, or lost its start."""

    at: int
    reason: str


class Block(NamedTuple):
    """Some consecutive lines of a log, in UTF-8."""

    text: bytes
    """Lines that each end in a line feed."""
    end: int
    """The offset in the (unzipped) file just after them."""
    whole: bool = True
    """False for a last line that has no line end, and so may still be growing."""
    skipped: tuple[SkippedText, ...] = ()


def open_bytes(path: Path) -> io.BufferedIOBase:
    """The file's content, unzipped. That of a database or a workbook is its readings, as CSV."""
    magic = _magic(path)
    if magic == database.MAGIC:
        return database.DatabaseText(path)
    if magic.startswith(workbook.MAGIC) and (book := workbook.read_workbook(path)):
        return io.BytesIO(book.text)
    if not magic.startswith(b"\x1f\x8b"):
        return path.open("rb")
    status = path.stat()
    if _is_bomb(path, status.st_size, status.st_mtime_ns):
        error = unpacks_too_far(str(path))
        raise UnopenedLog(error.cause, error.fix)
    return gzip.open(path, "rb")


@functools.lru_cache(maxsize=4096)
def _is_bomb(path: Path, size: int, modified: int) -> bool:
    """Unpacking is far faster than parsing. The size that a gzip file states may be false."""
    left = most_unpacked(size)
    with gzip.open(path) as file, contextlib.suppress(EOFError, zlib.error, gzip.BadGzipFile):
        while left >= 0 and (part := file.read1(BLOCK_BYTES)):
            left -= len(part)
    return left < 0


class Container(NamedTuple):
    """A database or a workbook, and which of its tables or sheets are read."""

    format: str
    read: list[str]
    left_out: list[str]


def container_of(path: Path) -> Container | None:
    if is_database(path):
        with database.DatabaseText(path) as text:
            return Container("sqlite", text.tables, text.left_out)
    book = workbook.read_workbook(path) if _magic(path).startswith(workbook.MAGIC) else None
    return Container("xlsx", book.sheets, book.left_out) if book else None


def is_database(path: Path) -> bool:
    return _magic(path) == database.MAGIC


def _magic(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(len(database.MAGIC))


def read_bytes(file: io.BufferedIOBase, size: int) -> bytes:
    """Up to `size` bytes. A gzip file that was cut short ends where its damage begins."""
    global bytes_read
    parts = []
    try:
        while size and (part := file.read1(size)):
            bytes_read += len(part)
            parts.append(part)
            size -= len(part)
    except (EOFError, zlib.error, gzip.BadGzipFile):
        pass
    return b"".join(parts)


def is_cut_short(path: Path) -> bool:
    """Whether it is a gzip file that does not end as one."""
    try:
        with open_bytes(path) as file:
            file.seek(0, io.SEEK_END)
    except (EOFError, zlib.error, gzip.BadGzipFile):
        return True
    return False


def peek(path: Path, offset: int, size: int) -> bytes:
    with open_bytes(path) as file:
        return read_bytes(file, size) if _seek(file, offset) else b""


def first_bytes(path: Path) -> bytes:
    """The file's start, after any NULs. Emptying a log under its writer leaves those in front."""
    with open_bytes(path) as file:
        head = read_bytes(file, _HEAD_BYTES)
        while head and head == bytes(len(head)):
            head = read_bytes(file, BLOCK_BYTES)
        # Of UTF-16, one NUL may belong to the first character.
        head = (
            head[(len(head) - len(head.lstrip(b"\0"))) // 2 * 2 :] if head[:4] == bytes(4) else head
        )
        return (head + read_bytes(file, max(0, _HEAD_BYTES - len(head))))[:_HEAD_BYTES]


def first_lines(path: Path, encoding: str) -> bytes:
    """The file's first lines, to tell its format by. Long ones count only if most are long."""
    short: list[bytes] = []
    long: list[bytes] = []
    size, too_long = 0, False
    for block in read_blocks(path, encoding, size=_HEAD_BYTES):
        too_long |= any(skip.reason == TOO_LONG for skip in block.skipped)
        for line in filter(bytes.strip, block.text.splitlines(keepends=True)):
            if len(line) > _HEAD_BYTES:
                long.append(line[:_HEAD_BYTES] + b"\n")
            elif size < _HEAD_BYTES:
                short.append(line)
                size += len(line)
        if size >= _HEAD_BYTES // 2 or len(long) >= _MOST_LONG_LINES:
            break
    if too_long and not (short or long):
        raise line_too_long(str(path))
    return b"".join(short if len(short) >= len(long) else long[:_MOST_LONG_LINES])


def count_lines(text: bytes) -> int:
    # bytes.count is slower.
    return int(np.count_nonzero(np.frombuffer(text, np.uint8) == ord("\n")))


class NotText(InputError):
    """Raised for a file that starts with bytes that no text has."""


def log_encoding(head: bytes, place: str, stated: str | None) -> str:
    """The encoding in which to cut a log into lines. `head` is its start, `stated` the job's.

    "utf-8" also stands for Windows-1252. The two differ only past ASCII, which may first occur far
    down the file, so `to_utf8` tells them apart.
    """
    if head.startswith(_ARCHIVES):
        raise InputError(
            f"{place} is an archive, or a workbook other than .xlsx, and not a log",
            "Save it as CSV or .xlsx, or unpack it. Gzip needs no unpacking.",
        )
    # The sample may end in mid-character. Padded, and with no surrogate to pair, it still decodes.
    sample = head[:_SAMPLE_BYTES].translate(_NO_SURROGATES)
    found = find_encoding(sample + bytes(-len(sample) % 4) if b"\0" in sample else sample)
    if found in ("utf-16", "utf-32"):
        # A block from the middle of the file has no byte-order mark of its own.
        return f"{found}-le" if head.startswith(codecs.BOM_LE) else f"{found}-be"
    if found.startswith("utf-16"):
        return found
    if head.startswith(codecs.BOM_UTF8):
        return "utf-8"
    if len(head) - len(head.translate(None, _CONTROL)) > 2 + len(head) // 50:
        raise NotText(f"{place} is not text", "Logs are text, Parquet, SQLite or .xlsx files.")
    return stated if stated and not codecs.lookup(stated).name.startswith("utf") else "utf-8"


def read_blocks(
    path: Path, encoding: str, offset: int = 0, size: int | None = None
) -> Iterator[Block]:
    """The file's lines from `offset` on, about `size` bytes at a time."""
    size = size or BLOCK_BYTES
    with open_bytes(path) as file:
        pending, ended, overlong = b"", not _seek(file, offset), False
        while not ended:
            # Larger blocks parse faster, but a small log should not pay their memory.
            wanted = 2 * size if offset > 8 * BLOCK_BYTES else size
            wanted = max(wanted, len(pending) // 4, BLOCK_BYTES * overlong)
            fresh = read_bytes(file, wanted)
            ended = len(fresh) < wanted
            pending += fresh
            if cut := _last_line_end(pending, encoding, ended):
                offset += cut
                yield _block(pending[:cut], encoding, offset, overlong)
                pending, overlong = pending[cut:], False
            elif overlong or len(pending) > MAX_LINE_BYTES or pending.endswith(_NULS):
                # Only what follows a line's last NULs can be a row, and only if it is short.
                start = pending.rfind(_NULS)
                overlong = (overlong and start < 0) or len(pending) - start > MAX_LINE_BYTES + 8
                spare = (len(pending) - len(_NULS) if overlong else max(start, 0)) // 4 * 4
                if spare > 0:
                    pending, offset = pending[spare:], offset + spare
        if pending or overlong:
            last = _block(pending, encoding, offset + len(pending), overlong)
            if last.text.strip() or last.skipped:
                yield last._replace(whole=False)


def _block(raw: bytes, encoding: str, end: int, overlong: bool) -> Block:
    """`overlong` says that the start of the first line has been dropped for its length."""
    text = _clean(raw, encoding)
    if not overlong and len(text) <= MAX_LINE_BYTES and b"\0" not in text:
        return Block(text, end)
    lines, skipped = text.split(b"\n"), []
    for at, line in enumerate(lines):
        # A run of NULs is where a power cut tore a line; what follows it was written afresh.
        torn = b"\0\0" in line
        line = line.rpartition(b"\0")[2] if torn else line.replace(b"\0", b"")
        if len(line) > MAX_LINE_BYTES or (overlong and not at and not torn):
            line = b""
            skipped.append(SkippedText(at, TOO_LONG))
        elif torn:
            skipped.append(SkippedText(at, "torn line"))
        lines[at] = line
    return Block(b"\n".join(lines), end, skipped=tuple(skipped))


def _seek(file: io.BufferedIOBase, offset: int) -> bool:
    try:
        return file.seek(offset) == offset
    except (EOFError, zlib.error, gzip.BadGzipFile):
        return False


def _last_line_end(raw: bytes, encoding: str, ended: bool) -> int:
    for mark in ("\n".encode(encoding), "\r".encode(encoding)):
        at = raw.rfind(mark)
        while at > 0 and at % len(mark):
            at = raw.rfind(mark, 0, at + len(mark) - 1)
        if at < 0:
            continue
        if not ended and len(mark) == 1 and b'"' in raw and raw.count(b'"', 0, at) % 2:
            # Leave a quoted cell that spans lines for the next block.
            before = raw.rfind(mark, 0, raw.rfind(b'"', 0, at))
            at = before if before > max(0, at - 4096) else at
        return at + len(mark)
    return 0


def to_utf8(raw: bytes, encoding: str) -> bytes:
    """Lines in the `log_encoding`, as UTF-8 with no byte-order marks."""
    if encoding != "utf-8":
        raw = raw.decode(encoding, errors="replace").encode(errors="replace")
    elif raw.isascii():
        return raw
    elif find_encoding(raw) != "utf-8":
        # Line by line, so that noise on one line does not change how the others read.
        raw = b"".join(map(_line_to_utf8, raw.splitlines(keepends=True)))
    return raw.replace(codecs.BOM_UTF8, b"")


def _line_to_utf8(line: bytes) -> bytes:
    if line.isascii():
        return line
    # Without their digits most lines are alike, so the answer is cached. The blank in front keeps
    # noise from passing for a byte-order mark.
    encoding = _cached_encoding(_ASCII_RUN.sub(b" ", b" " + line))
    return line.decode(encoding, errors="replace").encode()


def _clean(raw: bytes, encoding: str) -> bytes:
    """UTF-8 lines that end in a line feed, without colour codes, page breaks or end marks."""
    text = to_utf8(raw, encoding)
    if b"\r" in text:
        codes = np.frombuffer(text, np.uint8)
        if text.endswith(b"\r") or ((codes[:-1] == ord("\r")) & (codes[1:] != ord("\n"))).any():
            text = text.replace(b"\r\r\n", b"\n").replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        else:
            text = text.replace(b"\r", b"")
    if b"\x1a" in text or b"\f" in text:
        text = text.translate(None, b"\x1a\f")
    if b"\x1b" in text:
        text = _COLOUR.sub(b"", text)
    return text if text.endswith(b"\n") else text + b"\n"
