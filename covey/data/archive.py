"""Knows a device's logs as they grow and rotate, copies them to the store, and gives them back."""

import contextlib
import tempfile
from collections import defaultdict
from collections.abc import Generator
from pathlib import Path

from covey.data.chunks import (
    chunks_of,
    content_start,
    copy_points,
    holds_all_of,
    lead_of,
    packed_lines,
)
from covey.data.log_readings import BY_LINES, LogPart
from covey.data.sources import TOPIC, CopyPoint, FileChange, StoredChunk, StoredSource, find_changes
from covey.data.store import SCRATCH, ClassesOf, ReadingStore, new_id
from covey.errors import InputError
from covey.job.data import Data
from covey.logs.files import Fingerprint, Stamp, folder_of
from covey.logs.reader import Log
from covey.logs.rotation import rotated_since, series_of
from covey.logs.text import log_encoding, peek

_HEAD_BYTES = 1 << 13
_COMPARED = 8
"""The most logs with the same first lines that a new one is compared with."""


class DeviceLogs:
    """The logs in a folder, as sources that keep their identity. It keeps none of their content."""

    store: ReadingStore | None = None

    def __init__(self) -> None:
        self._sources: dict[int, StoredSource] = {}
        self._folder: str | None = None
        self._look = 0

    @property
    def notes(self) -> list[str]:
        return []

    def sources(self) -> list[StoredSource]:
        return list(self._sources.values())

    def is_present(self, source: StoredSource) -> bool:
        """Whether its file was in the folder at the last `track`."""
        return source.present and source.folder == self._folder

    def track(self, root: Path, files: dict[str, Stamp]) -> None:
        """Give each file of `--data` its source: the one that it continues, or else a new one."""
        folder = folder_of(root)
        self._folder, self._look = str(folder.absolute()), new_id()
        known = [source for source in self.sources() if source.name != TOPIC]
        # A log may be empty for a moment as it is saved, which is no new version of it.
        filled = {source.name for source in known if source.stamp and source.stamp.size}
        files = {name: stamp for name, stamp in files.items() if stamp.size or name not in filled}
        if folder != root:
            seen = [s for s in known if self.is_present(s) and s.name == root.name and s.stamp]
            if seen and not seen[0].continues_in(root):
                files |= _rotated(root, seen[0])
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
            source = StoredSource(new_id(), change.name, first_seen=self._look)
            if old and old.stamp and old.folder == self._folder:
                source.replaces = old.id
        elif source.kind == "rows":  # The file has more to give than the rows kept of it.
            old, source.present = source, False
            source = StoredSource(new_id(), change.name, replaces=old.id)
        source.name, source.folder = change.name, self._folder or ""
        source.stamp, source.present = change.stamp, True
        return [old, source] if old else [source]

    def _save(self, sources: list[StoredSource]) -> None:
        self._sources |= {source.id: source for source in sources}

    def on_disk(self, source: StoredSource) -> Path | None:
        """The file that holds the source, if one does."""
        return Path(source.folder, source.name) if self.is_present(source) else None

    def restore(self, source: StoredSource, lines: int = 0) -> Generator[LogPart, None, None]:
        """What is kept of a log, or of its first `lines`. A part lasts until the next is taken."""
        yield from ()

    def heading_for(self, source: StoredSource) -> str:
        """Its own, or else that of the same log's last file before it, if the store has one."""
        return source.heading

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

    @property
    def notes(self) -> list[str]:
        unkept = (s for s in self.sources() if s.readable and not (s.by_lines or self._chunks(s)))
        lost = "is not in the store, for lack of room: its readings last only while it is on disk"
        return [f"{s.name} {lost}" for s in unkept if self.is_present(s)]

    def sources(self) -> list[StoredSource]:
        return self.store.sources()

    def _chunks(self, source: StoredSource) -> list[StoredChunk]:
        return self.store.chunks(self.store.source(source.copy_of) or source)

    def _save(self, sources: list[StoredSource]) -> None:
        self.store.save(*sources)
        self._forget_empty()  # A log that was never copied can't be known under a new name.

    def _forget_empty(self) -> None:
        for source in self.sources():
            original = self.store.source(source.copy_of)
            # A copy that has gone is worth its record only if its path may be a label.
            spare = original and _place(original) == _place(source)
            if not (source.present and source.kind == "log") and (
                spare or not self._chunks(source)
            ):
                self.store.forget(source)

    def heading_for(self, source: StoredSource) -> str:
        if source.heading or source.stamp is None:
            return source.heading
        series, (modified, _, _) = series_of(source.name), source.stamp
        earlier = [
            (_place(each) == _place(source), each.stamp.modified, each.heading)
            for each in self.sources()
            if each.heading and each.stamp and each.stamp.modified <= modified
            if series.partition(".")[0] in each.name and series_of(each.name) == series
        ]
        return max(earlier)[-1] if earlier else ""

    def on_disk(self, source: StoredSource) -> Path | None:
        path = super().on_disk(source)
        if path is None:
            return None
        # It may have been rotated since `track`.
        known = source.fingerprint and self._chunks(source)
        return path if (source.continues_in(path) if known else _is_in_place(source)) else None

    def restore(self, source: StoredSource, lines: int = 0) -> Generator[LogPart, None, None]:
        store, lines = self.store, lines or (source.lines if source.copy_of else 0)
        lines = lines if source.by_lines else 0
        chunks = [
            c for c in self._chunks(source) if c.line < (lines or c.line + 1) and store.read(c)
        ]
        starts = [
            at for at, c in enumerate(chunks) if not at or c.number > chunks[at - 1].number + 1
        ]
        (store.folder / SCRATCH).mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=store.folder / SCRATCH) as scratch:
            (path := Path(scratch, source.name)).parent.mkdir(parents=True, exist_ok=True)
            for start, stop in zip(starts, [*starts[1:], None], strict=False):
                with path.open("wb") as file:
                    for chunk in chunks[start:stop]:
                        if lines and chunk.line + chunk.lines >= lines:
                            file.write(packed_lines(store.read(chunk), lines - chunk.line))
                        else:  # Chunks are gzip, and so are they end to end.
                            file.write((store.packed if source.by_lines else store.read)(chunk))
                yield LogPart(path, chunks[start].line, stop is None)

    def keep(self, classes_of: ClassesOf) -> None:
        """Copy what is new in the files, within the store's limit."""
        store, alike = self.store, defaultdict(list)
        for source in self.sources():
            alike[source.lead].append(source)
        for source in self.sources():
            if source.kind == "log" and source.copied != source.stamp:
                with contextlib.suppress(OSError):  # The view reports it, and it is tried again.
                    self._keep(source, alike, classes_of)
                store.shrink(classes_of)
        store.note_labels(classes_of)
        store.shrink(classes_of)
        self._forget_empty()
        store.keep_tally()

    def _keep(
        self, source: StoredSource, alike: dict[int, list[StoredSource]], classes_of: ClassesOf
    ) -> None:
        """`alike` has the sources by their `lead`."""
        store, path, stamp = self.store, self.on_disk(source), source.stamp
        if path is None or stamp is None or not _is_in_place(source):
            return
        others: list[StoredSource] = []
        source.lead = lead_of(path, source.hole or content_start(path))
        if not store.chunks(source):
            source.copy_of = None
            others = [each for each in alike[source.lead] if store.chunks(each)][-_COMPARED:]
            alike[source.lead].append(source)
        original = self._original_of(source, path, others)
        wanted = bool(original) or self._copy(source, path, stamp.size, classes_of)
        _fingerprint(source, source.length if wanted else stamp.size)
        source.copied = stamp
        store.share(source, original) if original else store.save(source)
        if not (chunks := store.chunks(source)) or len(chunks) <= chunks[-1].number:
            return
        for other in others:
            if other.kind == "log" and holds_all_of(other, chunks_of(path, content_start(path))):
                store.share(other, source)
        old = store.source(source.replaces)
        if old and old.kind == "rows" and old.continues_in(path):
            store.forget(old)  # The same readings are now there with all their columns.

    def _original_of(
        self, source: StoredSource, path: Path, others: list[StoredSource]
    ) -> StoredSource | None:
        """The one of `others` that starts with all of the file."""
        for _ in copy_points(source, path, CopyPoint()) if others else ():
            pass
        for other in others:
            same = (other.length, other.checksum) == (source.length, source.checksum)
            if same or holds_all_of(source, map(self.store.read, self.store.chunks(other))):
                source.by_lines = other.by_lines
                return other if same or other.by_lines else None
        return None

    def _copy(self, source: StoredSource, path: Path, size: int, classes_of: ClassesOf) -> bool:
        """Returns whether it is a file to keep."""
        store = self.store
        start = source.resume if store.chunks(source) else CopyPoint()
        if not start.number:
            form = _format_of(path)
            source.by_lines = form in BY_LINES
            if form is None or not (source.by_lines or size <= store.limit):
                return False
        for at, lines, content in copy_points(source, path, start):
            if not source.fingerprint:  # So that it is known again, even if the copy is cut short.
                _fingerprint(source, source.length)
            store.write(source, at, lines, content)
            if at.number:  # Until then its header is alone, and could be the first to go.
                store.shrink(classes_of)
            if not store.chunks(source):
                break  # Its start had to go, and the rest is no use without it.
        return True


def _place(source: StoredSource) -> tuple[str, str]:
    """What a log's rotations and its backups share."""
    return Path(source.name).parent.name, series_of(source.name)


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


def _rotated(log: Path, source: StoredSource) -> dict[str, Stamp]:
    """Where a lone log is, if it had more lines written to it and was then rotated."""
    beside = rotated_since(log, [source.stamp] if source.stamp else [])
    return {
        name: stamp
        for name, stamp in beside.items()
        if stamp != source.stamp and name != log.name
        if series_of(name) == series_of(log.name) or source.continues_in(log.with_name(name))
    }


def _holds_all_of(source: StoredSource, path: Path) -> bool:
    """Whether a file that was saved again starts with every byte that its source holds."""
    if source.kind == "rows":
        return source.continues_in(path)
    with contextlib.suppress(OSError):
        return holds_all_of(source, chunks_of(path, content_start(path)))
    return False


def _format_of(path: Path) -> str | None:
    """The file's format, or None if no setting could make it a log."""
    with contextlib.suppress(InputError):
        return Log(path, Data(channels=("-",))).place.format
    with contextlib.suppress(InputError):
        log_encoding(peek(path, content_start(path), _HEAD_BYTES), "", None)
        return BY_LINES[0]  # It is text, so more lines or other settings may make it readable.
    return None
