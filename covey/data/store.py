"""A device's one store of readings: its logs and payloads, byte for byte, compressed in SQLite.

Nothing here is parsed, so no setting of a job can change it. A source is one log, or the payloads
of one run of the agent, and is kept in numbered chunks. Every change is one transaction, and is
on the disk when it returns. A damaged file is replaced by what can be read of it.
"""

import contextlib
import gzip
import itertools
import re
import shutil
import sqlite3
import threading
import time
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path

import msgspec

from covey.data.disk import (
    LABELLED,
    READ_ERRORS,
    DamageError,
    DroppedRows,
    check_structure,
    connect,
    disk_error,
    eviction_order,
    from_json,
    is_damage,
    to_json,
    unpacked,
)
from covey.data.salvage import copy_readable, mend_first_page, move, name_aside
from covey.data.sources import TOPIC, CopyPoint, StoredChunk, StoredSource
from covey.data.tally import Holdings, StoreTally
from covey.errors import CoveyError, InputError
from covey.faults import Code
from covey.job.data import Data
from covey.logs.files import Fingerprint, Stamp
from covey.logs.sparkplug import is_birth
from covey.state import migrate_rows

FORMAT = 2
CHUNK_BYTES = 1 << 17
"""A chunk's usual size before it is compressed."""
SCRATCH = "scratch"
"""A folder in the store's for temporary files."""

_FILE, _SALVAGING, _TALLY = "readings.db", "salvaging-readings.db", "readings.tally"
_SCHEMA = f"""
CREATE TABLE IF NOT EXISTS facts (name TEXT PRIMARY KEY, value REAL);
CREATE TABLE IF NOT EXISTS sources (id INTEGER PRIMARY KEY, record TEXT);
CREATE TABLE IF NOT EXISTS chunks (
    id INTEGER PRIMARY KEY AUTOINCREMENT, source INTEGER, number INTEGER, line INTEGER,
    lines INTEGER, cost INTEGER, content BLOB, UNIQUE (source, number));
CREATE TABLE IF NOT EXISTS labelled (source INTEGER, number INTEGER, UNIQUE (source, number));
CREATE TABLE IF NOT EXISTS births (
    source INTEGER, topic TEXT, content BLOB, arrived REAL, UNIQUE (source, topic));
PRAGMA user_version = {FORMAT};
"""
# A chunk counts for more than its bytes, so that the limit also bounds the records in memory.
_CHUNK_OVERHEAD, _SOURCE_OVERHEAD, _BEST_RATIO = 256, 4096, 16
_SLACK = 1.25
_BIRTHS_BYTES = 2 << 20


class Payload(msgspec.Struct, array_like=True, gc=False):
    """One message from the sensor topic, as it came."""

    topic: str
    content: bytes
    arrived: float
    """Seconds since 1970."""
    faulty: bool = False
    """Whether a sensor was stuck or out of range when it arrived."""

    @property
    def memory_bytes(self) -> int:
        """About what Python takes to hold it."""
        return len(self.topic) + len(self.content) + 200


ClassesOf = Callable[[StoredChunk], Collection[str] | None]
"""The classes that a chunk's readings have, or None if an edit has replaced them."""

# Caches know a source by its id. So none is used twice, even if a power cut undoes its record.
new_id = itertools.count(time.time_ns()).__next__
_open_stores: "weakref.WeakValueDictionary[Path, ReadingStore]" = weakref.WeakValueDictionary()
_opening = threading.Lock()


def open_store(folder: Path) -> "ReadingStore":
    """The store in `folder`, which its users in a process share. It closes when none holds it."""
    with _opening:
        if (store := _open_stores.get(folder.resolve())) is None:
            try:
                store = _open_stores[folder.resolve()] = ReadingStore(folder)
            except (sqlite3.Error, OSError) as error:
                raise disk_error(folder, error) from None
        return store


class ReadingStore:
    """The readings of one device, within a size limit. Any thread may use it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._tally = StoreTally(folder / _TALLY)
        self.losses = self._tally.losses
        self._has_label = re.compile(rb"(?!)")
        self._lock = threading.RLock()
        self._limits: weakref.WeakKeyDictionary[object, float] = weakref.WeakKeyDictionary()
        self._db = sqlite3.connect(":memory:", check_same_thread=False)
        self._sources: dict[int, StoredSource] = {}
        self._verified = self._damaged = False
        try:
            self._open_as_it_was_left()
        except READ_ERRORS as error:
            if not is_damage(error):
                raise
            self._salvage()
        shutil.rmtree(folder / SCRATCH, ignore_errors=True)
        self._migrate()
        self._topic = StoredSource(new_id(), TOPIC, kind="payloads")
        """This run's payloads. It is saved with the first of them."""

    def _open_as_it_was_left(self) -> None:
        path, tally = self.folder / _FILE, self._tally
        emptied = tally.path.exists() and not (path.exists() and path.stat().st_size)
        if emptied or (self.folder / _SALVAGING).exists():
            raise DamageError
        self._open()
        if tally.held.serial > (held := self._holdings()).serial:
            tally.note_damage(f"{path} was damaged, and lacks its last writes", held)
        elif not tally.sound:
            if "tallied" in self._facts:
                text = f"{tally.path} was damaged or missing, and is written again"
                self.losses.add(_TALLY, Code.FILE_REBUILT, text)
            tally.start(held)
        self._set("tallied", 1)
        self._db.commit()

    def _open(self) -> None:
        self._db = db = connect(self.folder / _FILE)
        weakref.finalize(self, db.close).atexit = False  # A thread may be in it at exit.
        if (found := db.execute("PRAGMA user_version").fetchone()[0]) > FORMAT:
            raise InputError(
                f"{self.folder} was written by a newer Covey (format {found}, not {FORMAT})",
                "Upgrade Covey.",
            )
        if found < FORMAT or not db.execute("PRAGMA table_info(births)").fetchone():
            db.executescript(_SCHEMA)
        self._load()

    def _salvage(self) -> None:
        """Go on in a new file, with all that can be read of the old. It may be cut short."""
        path, old, known = self.folder / _FILE, self.folder / _SALVAGING, self.sources()
        self._db.close()
        if old.exists():
            for suffix in ("-wal", "-shm", ""):
                Path(f"{path}{suffix}").unlink(missing_ok=True)
        else:
            move(path, old)
        mend_first_page(old, _SCHEMA)
        self._open()
        copy_readable(old, self._db, known)
        self._load()
        self._topic, aside = StoredSource(new_id(), TOPIC, kind="payloads"), name_aside(path)
        self._tally.note_damage(f"{path} was damaged, and is now {aside}", self._holdings())
        move(old, aside)
        self._verified, self._damaged = True, False

    def _holdings(self) -> Holdings:
        serial = self._db.execute("SELECT max(seq) FROM sqlite_sequence").fetchone()[0]
        only_here = (s for s in self._sources.values() if s.kind != "log" or not s.present)
        return Holdings(serial or 0, sum(c.lines for s in only_here for c in self.chunks(s)))

    def keep_tally(self) -> None:
        """After some writes. If damage undoes them, the next start then knows it."""
        with self._transaction(), contextlib.suppress(OSError):
            self._tally.update(self._holdings())

    def verify(self) -> None:
        """Read all of it, once, so that damage is found while the logs can still mend it."""
        if self._verified:
            return
        try:
            with self._transaction():
                check_structure(self._db)
                if {*self._chunks} - {*self._sources}:
                    raise DamageError
            for source in self.sources():
                for chunk in self.chunks(source):
                    self.read(chunk)
        except CoveyError:
            if not self._verified:
                raise
        self._verified = True

    def _load(self) -> None:
        records = self._db.execute("SELECT id, record FROM sources ORDER BY id")
        sources = {id: from_json(text, StoredSource) for id, text in records}
        chunks: dict[int, list[StoredChunk]] = {}
        for row in self._db.execute(
            f"SELECT {', '.join(StoredChunk._fields)} FROM chunks ORDER BY id"
        ):
            chunks.setdefault(row[1], []).append(StoredChunk(*row))
        self._sources, self._chunks = sources, chunks
        self._facts: dict[str, float] = dict(self._db.execute("SELECT * FROM facts"))
        self._labelled: set[tuple[int, int]] = set(self._db.execute("SELECT * FROM labelled"))
        self.size = sum(chunk.cost for each in chunks.values() for chunk in each)

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[None]:
        with self._lock:
            try:
                if self._damaged:  # There was no room to salvage it when that was found.
                    self._salvage()
            except (sqlite3.Error, OSError) as error:
                raise disk_error(self.folder, error) from None
            try:
                yield
                self._db.commit()
            except sqlite3.Error as error:
                with contextlib.suppress(*READ_ERRORS):
                    self._db.rollback()
                    self._load()
                if is_damage(error):
                    self._damaged = True
                    with contextlib.suppress(sqlite3.Error, OSError):
                        self._salvage()
                raise disk_error(self.folder, error) from None

    def sources(self) -> list[StoredSource]:
        """Oldest first."""
        with self._lock:
            return list(self._sources.values())

    def source(self, id: int | None) -> StoredSource | None:
        return self._sources.get(id or 0)

    def chunks(self, source: StoredSource) -> list[StoredChunk]:
        """In order. A number is missing where the size limit removed a chunk."""
        with self._lock:
            return list(self._chunks.get(source.id, ()))

    def packed(self, chunk: StoredChunk) -> bytes:
        """A chunk's content, as gzip. Empty if it has been removed since it was listed."""
        query = "SELECT content FROM chunks WHERE source = ? AND number = ?"
        with self._transaction():
            found = self._db.execute(query, (chunk.source, chunk.number)).fetchone()
        return found[0] if found else b""

    def read(self, chunk: StoredChunk) -> bytes:
        """A chunk's content. Empty if it has been removed."""
        with self._transaction():
            return unpacked(packed) if (packed := self.packed(chunk)) != b"" else b""

    def payloads(self, chunk: StoredChunk) -> list[Payload]:
        content = self.read(chunk)
        return msgspec.msgpack.decode(content, type=list[Payload]) if content else []

    def newest_payloads(self, size: int) -> list[Payload]:
        """In order, with none missing between them, up to about `size` bytes of memory.

        In front are the birth messages that they need.
        """
        found = self._newest_payloads(size)
        return self.births(before=found[0].arrived) + found if found else []

    def births(self, before: float) -> list[Payload]:
        """The last Sparkplug birth on each topic. Later payloads may have only its aliases."""
        query = "SELECT topic, content, max(arrived) FROM births WHERE arrived < ? GROUP BY topic"
        with self._transaction():
            return [Payload(*row) for row in self._db.execute(query, (before,))]

    def _newest_payloads(self, size: int) -> list[Payload]:
        found: list[Payload] = []
        for source in reversed([each for each in self.sources() if each.kind == "payloads"]):
            chunks = self.chunks(source)
            for back, chunk in enumerate(reversed(chunks)):
                if size <= 0 or chunk.number != chunks[-1].number - back:
                    return found
                found[:0] = payloads = self.payloads(chunk)
                size -= sum(payload.memory_bytes for payload in payloads)
        return found

    def save(self, *sources: StoredSource) -> None:
        with self._transaction():
            for source in sources:
                self._save(source)

    def write(self, source: StoredSource, at: CopyPoint, lines: int, content: bytes) -> None:
        """Save a source with a chunk, in place of any that it has from `at` on."""
        with self._transaction():
            self._write(source, at.number, at.line, lines, content)

    def share(self, source: StoredSource, original: StoredSource) -> None:
        """Save a source that another's chunks start with, and so needs none of its own."""
        with self._transaction():
            self._delete(self.chunks(source))
            for each in self.sources():
                if each is source or each.copy_of == source.id:
                    each.copy_of = original.id
                    self._save(each)

    def forget(self, source: StoredSource) -> None:
        with self._transaction():
            self._delete(self.chunks(source))
            self._db.execute("DELETE FROM sources WHERE id = ?", (source.id,))
            self._sources.pop(source.id, None)
            self._chunks.pop(source.id, None)

    def add_payloads(self, payloads: Sequence[Payload]) -> None:
        """All are stored, or none."""
        with self._transaction():
            number, line, last = 0, 0, []
            if chunks := self.chunks(self._topic):
                number, line, last = chunks[-1].number, chunks[-1].line, self.payloads(chunks[-1])
            for batch in _in_chunks([*last, *payloads]):
                self._write(self._topic, number, line, len(batch), msgspec.msgpack.encode(batch))
                if any(self._has_label.search(payload.content) for payload in batch):
                    self._note_labelled(self._topic.id, number)
                number, line = number + 1, line + len(batch)
            for birth in (payload for payload in payloads if is_birth(payload.topic)):
                self._keep_birth(birth)
            # A view knows which readings are of rare classes, so it has the first go at shrinking.
            if self.size > self.limit * _SLACK:
                self.shrink(lambda chunk: ())
        with contextlib.suppress(CoveyError):  # They are stored, and must not be again.
            self.keep_tally()

    def _keep_birth(self, birth: Payload) -> None:
        """A second copy, which outlasts its chunk and this run of the agent."""
        row = self._topic.id, birth.topic, birth.content, birth.arrived
        self._db.execute("REPLACE INTO births VALUES (?, ?, ?, ?)", row)
        sizes = "SELECT rowid AS id, sum(length(content) + 256) OVER (ORDER BY rowid DESC) AS size"
        oldest = f"SELECT id FROM ({sizes} FROM births) WHERE size > {_BIRTHS_BYTES}"
        self._db.execute(f"DELETE FROM births WHERE rowid IN ({oldest})")

    def expect_labels(self, keys: Collection[str]) -> None:
        """Payloads with a value for one of these keys are labelled, even before a view has them."""
        names = "|".join(re.escape(key.rpartition(".")[2]) for key in keys).encode(errors="replace")
        self._has_label = re.compile(rb'"(?:%s)"\s*:\s*(?!\s|null|"")' % names, re.IGNORECASE)

    def note_labels(self, classes_of: ClassesOf) -> None:
        """Remember which chunks a view finds labels in, for when another, or none, is open."""
        with self._transaction():
            for chunk in itertools.chain(*self._chunks.values()):
                if (chunk.source, chunk.number) not in self._labelled and classes_of(chunk):
                    self._note_labelled(chunk.source, chunk.number)

    @property
    def dropped(self) -> DroppedRows:
        return DroppedRows(*(int(self._facts.get(fact, 0)) for fact in ("removed", "labelled")))

    @property
    def limit(self) -> float:
        """In bytes: the largest that an open dataset asks for, or else the last that one did."""
        with self._lock:
            last = self._facts.get("limit", Data(channels=("",)).store_mb * 1e6)
            return max(self._limits.values(), default=last)

    def ask_limit(self, user: object, size: float) -> None:
        """It counts for as long as `user` lives."""
        with self._transaction():
            self._limits[user] = size
            self._set("limit", self.limit)

    def shrink(self, classes_of: ClassesOf) -> None:
        """Remove chunks if the store is over its limit, until it is a little under."""
        if self.size <= self.limit:
            return

        def classes(chunk: StoredChunk) -> Collection[str] | None:
            found = classes_of(chunk)
            marked = found is not None and (chunk.source, chunk.number) in self._labelled
            return found or (LABELLED,) if marked else found

        with self._transaction():
            while self.size > (wanted := 0.95 * self.limit):
                chunks = sorted(
                    c for each in self._chunks.values() for c in each if self._may_go(c)
                )
                if not chunks:
                    break
                for chunk in eviction_order(chunks, classes, lambda chunk: chunk.cost, self.limit):
                    self._evict(chunk, classes(chunk))
                    if self.size <= wanted:
                        break
            self._db.commit()
            with contextlib.suppress(sqlite3.Error):  # The next time will do.
                self._db.executescript(
                    "PRAGMA incremental_vacuum"
                )  # Gives the disk its space back.

    def _evict(self, chunk: StoredChunk, classes: Collection[str] | None) -> None:
        source = self._sources[chunk.source]
        going = [chunk] if source.by_lines else self.chunks(source)
        readings = sum(each.lines for each in going) if source.by_lines else source.readable
        self._delete(going)
        for fact in ["removed", "labelled"][: 1 + bool(classes)] if going else ():
            self._set(fact, self._facts.get(fact, 0) + readings * (classes is not None))

    def _note_labelled(self, source: int, number: int) -> None:
        self._db.execute("REPLACE INTO labelled VALUES (?, ?)", (source, number))
        self._labelled.add((source, number))

    def _may_go(self, chunk: StoredChunk) -> bool:
        chunks = self._chunks[chunk.source]
        if chunk.source == self._topic.id:
            return chunk != chunks[-1]  # The next payloads are numbered from it.
        # A log's first chunk holds its header, which the others need.
        return chunk.number > 0 or len(chunks) == 1 or self._sources[chunk.source].kind != "log"

    def _save(self, source: StoredSource) -> None:
        self._db.execute("REPLACE INTO sources VALUES (?, ?)", (source.id, to_json(source)))
        self._sources[source.id] = source

    def _write(
        self, source: StoredSource, number: int, line: int, lines: int, content: bytes
    ) -> None:
        # Logs can come by the gigabyte, so they get the fastest level.
        packed = gzip.compress(content, 1 if source.kind == "log" else 6, mtime=0)
        cost = max(len(packed), len(content) // _BEST_RATIO) + _CHUNK_OVERHEAD
        fields = source.id, number, line, lines, cost + (0 if number else _SOURCE_OVERHEAD)
        labelled = (source.id, number) in self._labelled
        self._delete([chunk for chunk in self.chunks(source) if chunk.number >= number])
        if labelled:
            self._note_labelled(source.id, number)
        added = self._db.execute("INSERT INTO chunks VALUES (NULL,?,?,?,?,?,?)", (*fields, packed))
        self._chunks.setdefault(source.id, []).append(StoredChunk(added.lastrowid or 0, *fields))
        self.size += fields[-1]
        self._save(source)

    def _delete(self, chunks: list[StoredChunk]) -> None:
        for chunk in chunks:
            self._db.execute("DELETE FROM chunks WHERE id = ?", (chunk.id,))
            self._chunks[chunk.source].remove(chunk)
            if (place := (chunk.source, chunk.number)) in self._labelled:
                self._db.execute("DELETE FROM labelled WHERE source = ? AND number = ?", place)
                self._labelled.remove(place)
            self.size -= chunk.cost

    def _set(self, fact: str, value: float) -> None:
        if self._facts.get(fact) != value:
            self._db.execute("REPLACE INTO facts VALUES (?, ?)", (fact, value))
            self._facts[fact] = value

    def _migrate(self) -> None:
        """Take in an earlier store in one transaction, which also notes that it has been."""
        if migrate_rows.has_rows(self.folder) and not self._facts.get("migrated"):
            with self._transaction():
                outcome = 1 if self._take_in_rows() else 2.0
                self._set("limit", max(self.limit, self.size))
                self._set("migrated", outcome)
        if outcome := self._facts.get("migrated", 0):
            migrate_rows.remove_rows(self.folder, keep_as=".damaged" if outcome == 2 else None)
            with self._transaction():
                self._set("migrated", 0)

    def _take_in_rows(self) -> bool:
        """Returns whether the earlier store was sound."""
        path = self.folder / "rows.db"
        try:
            if not path.stat().st_size:
                raise DamageError
            for source in migrate_rows.read_sources(self.folder):
                self._add_migrated(source)
        except (migrate_rows.DamagedRowsError, sqlite3.Error) as error:
            if isinstance(error, sqlite3.Error) and not is_damage(error):
                raise
            kept = sum(chunk.lines for each in self._chunks.values() for chunk in each)
            text = f"{path} is damaged. Only {kept:,} of its rows are kept, and the logs on disk."
            self.losses.add(path.name, Code.STORE_DAMAGED, text)
            return False
        return True

    def _add_migrated(self, old: migrate_rows.MigratedSource) -> None:
        source = StoredSource(new_id(), old.name, present=old.present, kind="rows")
        source.folder, source.stamp = old.folder, Stamp(*old.stamp) if old.stamp else None
        source.fingerprint = Fingerprint(*old.fingerprint) if old.fingerprint else None
        line = 0
        for number, rows in enumerate(old.rows):
            self._write(source, number, line, len(rows), msgspec.msgpack.encode(rows))
            line += len(rows)


def _in_chunks(payloads: list[Payload]) -> Iterator[list[Payload]]:
    start = size = 0
    for stop, payload in enumerate(payloads, 1):
        size += len(payload.topic) + len(payload.content) + 16
        if size >= CHUNK_BYTES or stop == len(payloads):
            yield payloads[start:stop]
            start, size = stop, 0
