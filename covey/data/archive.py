"""Knows a device's logs as they grow and rotate, copies them to the store, and gives them back."""

import contextlib
import gzip
import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from covey.data.log_rows import BY_LINES
from covey.data.sources import TOPIC, FileChange, find_changes
from covey.data.store import (
    CHUNK_BYTES,
    SCRATCH,
    ClassesOf,
    CopyPoint,
    ReadingStore,
    StoredSource,
    new_id,
)
from covey.errors import InputError
from covey.job.data import Data
from covey.logs.files import Fingerprint, Stamp, folder_of, list_files
from covey.logs.reader import Log
from covey.logs.text import log_encoding, open_bytes, peek

_HEAD_BYTES = 1 << 13
_PADDING = b"\0 \t\r\n]}"
"""What a logger may write over as it adds rows: reserved space, or the end of a JSON array."""


class LogPart(NamedTuple):
    """A file that holds a log, or one of the runs of its lines that the store still has."""

    path: Path
    line: int = 0
    """How many of the log's lines come before it."""
    last: bool = True


class DeviceLogs:
    """The logs in a folder, as sources that keep their identity. It keeps none of their content."""

    store: ReadingStore | None = None

    def __init__(self) -> None:
        self._sources: dict[int, StoredSource] = {}
        self._folder: str | None = None

    @property
    def notes(self) -> list[str]:
        return self.store.notes if self.store else []

    def sources(self) -> list[StoredSource]:
        return list(self._sources.values())

    def is_present(self, source: StoredSource) -> bool:
        """Whether its file was in the folder at the last `track`."""
        return source.present and source.folder == self._folder

    def track(self, root: Path, files: dict[str, Stamp]) -> None:
        """Give each file of `--data` its source: the one that it continues, or else a new one."""
        folder = folder_of(root)
        self._folder = str(folder.absolute())
        known = [source for source in self.sources() if source.name != TOPIC]
        # A log may be empty for a moment as it is saved, which is no new version of it.
        filled = {source.name for source in known if source.stamp and source.stamp.size}
        files = {name: stamp for name, stamp in files.items() if stamp.size or name not in filled}
        for source in known if folder != root else ():
            if self.is_present(source) and source.name == root.name:
                files |= _grown_and_renamed(source, files.get(root.name))
        found = find_changes(folder, files, known)
        for source in found.gone:
            source.present = False
        # An unchanged file needs a look if its folder moved, or only its parsed rows are kept.
        changed = {change.continues for change in found.changed}
        changes = found.changed + [
            FileChange(source.name, files[source.name], source, None)
            for source in known
            if source.present and source not in changed
            if source.kind == "rows" or source.folder != self._folder
        ]
        touched = [each for change in changes for each in self._match(folder, change)]
        self._save([*found.gone, *touched])

    def _match(self, folder: Path, change: FileChange[StoredSource]) -> list[StoredSource]:
        """The sources that a change touches. The last is the file's own."""
        source, old, path = change.continues, change.replaces, folder / change.name
        if old and not source and not old.present and _holds_all_of(old, path):
            source = old
            source.edition += 1
        if source is None:
            source = StoredSource(new_id(), change.name)
            if old and old.stamp and old.folder == self._folder:
                source.replaces, source.as_long = old.id, 2 * change.stamp.size >= old.stamp.size
        elif source.kind == "rows":  # The file has more to give than the rows kept of it.
            old, source.present = source, False
            source = StoredSource(new_id(), change.name, replaces=old.id, as_long=True)
        source.name, source.folder = change.name, self._folder or ""
        source.stamp, source.present = change.stamp, True
        return [old, source] if old else [source]

    def _save(self, sources: list[StoredSource]) -> None:
        self._sources |= {source.id: source for source in sources}

    def on_disk(self, source: StoredSource) -> Path | None:
        """The file that holds the source, if one does."""
        return Path(source.folder, source.name) if self.is_present(source) else None

    def restore(self, source: StoredSource) -> Iterator[LogPart]:
        """What is kept of a log that is not on disk. Each part lasts until the next is taken."""
        return iter(())

    def keep(self, classes_of: ClassesOf) -> None:
        """Note what the changed files now hold, so as to know them when they have grown."""
        for source in self.sources():
            if source.present and source.stamp and source.copied != source.stamp:
                with contextlib.suppress(OSError):
                    _fingerprint(source, source.stamp.size)
                    source.copied = source.stamp


class LogArchive(DeviceLogs):
    """A device's logs with their content in a store, which it asks to keep to `limit` bytes."""

    store: ReadingStore

    def __init__(self, store: ReadingStore, limit: float) -> None:
        super().__init__()
        self.store = store
        store.ask_limit(self, limit)

    def sources(self) -> list[StoredSource]:
        return self.store.sources()

    def _save(self, sources: list[StoredSource]) -> None:
        self.store.save(*sources)
        self._forget_empty()  # A log that was never copied can't be known under a new name.

    def _forget_empty(self) -> None:
        for source in self.sources():
            if not (source.present and source.kind == "log") and not self.store.chunks(source):
                self.store.forget(source)

    def on_disk(self, source: StoredSource) -> Path | None:
        path = super().on_disk(source)
        if path is None:
            return None
        # It may have been rotated since `track`.
        known = source.fingerprint and self.store.chunks(source)
        return path if (source.continues_in(path) if known else _is_in_place(source)) else None

    def restore(self, source: StoredSource) -> Iterator[LogPart]:
        store, chunks = self.store, self.store.chunks(source)
        starts = [
            at for at, c in enumerate(chunks) if not at or c.number > chunks[at - 1].number + 1
        ]
        (store.folder / SCRATCH).mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=store.folder / SCRATCH) as scratch:
            path = Path(scratch, Path(source.name).name)
            for start, stop in zip(starts, [*starts[1:], None], strict=False):
                # Chunks are gzip, and so are they end to end. That keeps the file small.
                with path.open("wb") as file:
                    file.writelines(
                        map(store.packed if source.by_lines else store.read, chunks[start:stop])
                    )
                yield LogPart(path, chunks[start].line, stop is None)

    def keep(self, classes_of: ClassesOf) -> None:
        """Copy what is new in the files, within the store's limit."""
        store = self.store
        for source in self.sources():
            if source.kind == "log" and source.copied != source.stamp:
                with contextlib.suppress(OSError):  # The view reports it, and it is tried again.
                    self._copy(source, classes_of)
                store.shrink(classes_of)
        store.shrink(classes_of)
        self._forget_empty()

    def _copy(self, source: StoredSource, classes_of: ClassesOf) -> None:
        store, path, stamp = self.store, self.on_disk(source), source.stamp
        if path is None or stamp is None or not _is_in_place(source):
            return
        at, wanted = source.resume if store.chunks(source) else CopyPoint(), True
        if not at.number:
            form = _format_of(path)
            source.by_lines = form in BY_LINES
            wanted = form is not None and (source.by_lines or stamp.size <= store.limit)
        for content in _chunks_of(path, at.offset) if wanted else ():
            lines = content.count(b"\n") or content.count(b"\r")
            if solid := content.rstrip(_PADDING):
                source.resume, source.length = at, at.offset + len(solid)
                source.checksum = zlib.crc32(solid, at.checksum)
            if not source.fingerprint:  # So that it is known again, even if the copy is cut short.
                _fingerprint(source, source.length)
            store.write(source, at, lines, content)
            checksum = zlib.crc32(content, at.checksum)
            at = CopyPoint(at.number + 1, at.offset + len(content), at.line + lines, checksum)
            if at.number > 1:  # Until then its header is alone, and could be the first to go.
                store.shrink(classes_of)
            if not store.chunks(source):
                break  # Its start had to go, and the rest is no use without it.
        _fingerprint(source, source.length if wanted else stamp.size)
        source.copied = stamp
        store.save(source)
        old = store.source(source.replaces)
        if old and old.kind == "rows" and store.chunks(source) and old.continues_in(path):
            store.forget(old)  # The same readings are now there with all their columns.


def _is_in_place(source: StoredSource) -> bool:
    """Whether its name still leads to the file that `track` saw."""
    with contextlib.suppress(OSError):
        inode = Path(source.folder, source.name).stat().st_ino
        return source.stamp is not None and source.stamp.inode == inode
    return False


def _fingerprint(source: StoredSource, length: int) -> None:
    """Note what its file holds, unless another has taken the name in the meantime."""
    found = Fingerprint.of(Path(source.folder, source.name), length)
    if _is_in_place(source):
        source.fingerprint = found


def _grown_and_renamed(source: StoredSource, now: Stamp | None) -> dict[str, Stamp]:
    """Where a lone log is, if it had more lines written to it and was then rotated."""
    folder, seen = Path(source.folder), source.stamp
    if seen is None or now is None or now.inode == seen.inode:
        return {}
    return {
        name: stamp
        for name, stamp in list_files(folder, deep=False).items()
        if stamp.inode == seen.inode and stamp.size > seen.size
        if source.continues_in(folder / name)
    }


def _format_of(path: Path) -> str | None:
    """The file's format, or None if no setting could make it a log."""
    with contextlib.suppress(InputError):
        return Log(path, Data(channels=("-",))).place.format
    with contextlib.suppress(InputError):
        log_encoding(peek(path, 0, _HEAD_BYTES), "", None)
        return BY_LINES[0]  # It is text, so more lines or other settings may make it readable.
    return None


def _holds_all_of(source: StoredSource, path: Path) -> bool:
    """Whether a file that was saved again starts with every byte that its source holds."""
    if source.kind == "rows":
        return source.continues_in(path)
    checksum, left = 0, source.length
    with contextlib.suppress(OSError):
        for content in _chunks_of(path, 0) if left else ():
            checksum, left = zlib.crc32(content[:left], checksum), left - len(content)
            if left <= 0:
                return checksum == source.checksum
    return False


def _chunks_of(path: Path, offset: int) -> Iterator[bytes]:
    """A file's unzipped bytes from `offset` on, cut at line ends where it has them."""
    pending = b""
    with open_bytes(path) as file, contextlib.suppress(EOFError, zlib.error, gzip.BadGzipFile):
        head = file.read(8)
        # In UTF-16 and UTF-32, a line end has NULs after it.
        width = 4 if b"\0\0" in head else 2 if b"\0" in head else 1
        file.seek(offset)
        while fresh := file.read1(CHUNK_BYTES - len(pending)):
            pending += fresh
            if len(pending) == CHUNK_BYTES:
                cut = pending.rfind(b"\n") + 1 or pending.rfind(b"\r") + 1 or CHUNK_BYTES
                cut += -cut % width
                yield pending[:cut]
                pending = pending[cut:]
    if pending:
        yield pending
