"""A state folder: one SQLite file of checksummed records, and a key."""

import fcntl
import os
import sqlite3
import zlib
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Literal, Self, TypeVar

from covey.errors import CoveyError, InputError
from covey.events import Save
from covey.state.files import DATABASE, SNAPSHOT, replacing, write_atomically
from covey.state.lock import FolderInUseError, FolderLock
from covey.state.migrate import migrate
from covey.state.records import DamagedStateError, Records

FORMAT_VERSION = 3
E = TypeVar("E")

Owner = Literal["aggregator", "agent"]
_APPLICATION_IDS: dict[Owner, int] = {"aggregator": 0x43565953, "agent": 0x43565941}
_CACHE_KIB: dict[Owner, int] = {"aggregator": 16384, "agent": 128}
_BUSY_SECONDS = 30
_FINALS = "final commits"
_WAYS_BACK: dict[Owner, str] = {
    "aggregator": "Start `covey serve` or `covey gateway` again, to recover from its snapshot.",
    "agent": "Start the agent: it sets the file aside, and catches up.",
}


class StorageError(CoveyError):
    """The disk refused a read or a write. Nothing that was committed is lost."""


def load_secret(path: Path) -> bytes:
    """The 32 random bytes in a key file, which is made on first use."""
    if not path.exists():
        write_atomically(path, os.urandom(32).hex().encode() + b"\n", secret=True)
    try:
        secret = bytes.fromhex(path.read_text())
    except ValueError:
        secret = b""
    if len(secret) != 32:
        raise CoveyError(
            f"the key file {path} is damaged",
            "Put it back from a backup (`covey restore`, for an aggregator), or delete it to make "
            "a new key (docs/security.md).",
        )
    path.chmod(0o600)
    return secret


class Database:
    """Writes gather in one transaction until `commit`, which waits for the disk.

    After a final `Save`, the journal is emptied, and an aggregator's snapshot is taken.

    A folder of an older format is migrated, unless it is opened `to_read`: then only a copy is.
    """

    def __init__(
        self,
        folder: Path,
        owner: Owner,
        *,
        create: bool = False,
        to_read: bool = False,
        name: str = DATABASE,
    ) -> None:
        self.path, self._owner = folder / name, owner
        self._turn: int | None = None
        self._final = self._journal_has_secrets = False
        self.changed = True
        """Since the last snapshot."""
        if not self.path.exists():
            if not create:
                lost = self._damaged("it is missing") if (folder / SNAPSHOT).exists() else None
                raise lost or InputError(
                    f"{folder} holds no {owner}'s state",
                    "Give --state the folder that `covey serve` uses, once that has started.",
                )
            self.path.touch(0o600)  # SQLite gives its journal the same mode.
        self._inode = self.path.stat().st_ino
        with self._explained():
            self._db = sqlite3.connect(self.path, isolation_level=None, timeout=_BUSY_SECONDS)
            try:
                self._db.execute("PRAGMA synchronous = FULL")
                self._db.execute("PRAGMA secure_delete = ON")
                self._db.execute("PRAGMA journal_size_limit = 8000000")
                self._db.execute(f"PRAGMA cache_size = -{_CACHE_KIB[owner]}")
                self._check_format(owner, create, to_read)
                if create:
                    self._db.execute("PRAGMA journal_mode = WAL")  # A copy is not in that mode.
                    self._journal_has_secrets = True  # A crash may have left some.
            except BaseException:
                self.close()
                raise

    def _check_format(self, owner: Owner, create: bool, to_read: bool) -> None:
        version = self._version()
        (application,) = self._db.execute("PRAGMA application_id").fetchone()
        if version == 0 and create:
            self._db.executescript(
                "PRAGMA journal_mode = WAL; BEGIN;"
                "CREATE TABLE records (key TEXT PRIMARY KEY, crc INTEGER NOT NULL, value BLOB);"
                f"PRAGMA application_id = {_APPLICATION_IDS[owner]};"
                f"PRAGMA user_version = {FORMAT_VERSION}; COMMIT;"
            )
        elif version == 0:
            raise self._damaged("it is empty")
        elif application != _APPLICATION_IDS[owner]:
            raise InputError(
                f"{self.path.parent} is not an {owner}'s state folder",
                "The aggregator and each agent need a folder of their own; check --state.",
            )
        elif version > FORMAT_VERSION:
            raise InputError(
                f"{self.path.parent} was written by a newer Covey "
                f"(state format {version}; this one reads up to {FORMAT_VERSION})",
                "Upgrade Covey. The folder has not been changed.",
            )
        elif version < FORMAT_VERSION:
            if to_read:
                # With no name, SQLite makes a private file and deletes it on closing.
                with closing(self._db) as original:
                    self._db = sqlite3.connect("", isolation_level=None)
                    original.backup(self._db)
            self._migrate(owner, owned=create or to_read)

    def _migrate(self, owner: Owner, *, owned: bool) -> None:
        """Never under an older Covey that is still running on the folder."""
        lock = None
        try:
            lock = None if owned else FolderLock(self.path.parent)
        except FolderInUseError:
            if self._version() < FORMAT_VERSION:
                raise InputError(
                    f"an older Covey is running on {self.path.parent}",
                    "Restart it, so that it runs this version and upgrades the folder.",
                ) from None
        try:
            self._begin()
            records = Records(self)
            migrate(records, owner, self._version())
            self._db.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
            self.commit_saves(records.drain())
            self.scrub()
        finally:
            if lock:
                lock.close()

    def scrub(self) -> None:
        """So that nothing that was deleted lingers in free pages or in the journal."""
        with self._in_turn(), suppress(sqlite3.OperationalError):  # It needs room.
            self._db.executescript("VACUUM; PRAGMA wal_checkpoint(TRUNCATE)")

    @property
    def finals(self) -> int:
        """How many final commits an aggregator has made: of two copies, which is the newer."""
        return int.from_bytes(self.get(_FINALS) or b"")

    def check_file(self) -> None:
        """SQLite goes on with a file that has been deleted or emptied, from its cache."""
        status = self.path.stat() if self.path.exists() else None
        if status is None or status.st_ino != self._inode or not status.st_size:
            raise self._damaged("it was deleted, replaced or emptied while it was in use")

    def check(self) -> None:
        """Reads all of it. Raises `DamagedStateError` unless it is whole."""
        with self._explained():
            self._db.execute("PRAGMA shrink_memory")  # So that it reads the disk.
            (verdict,) = self._db.execute("PRAGMA integrity_check(1)").fetchone()
            if verdict != "ok":
                raise self._damaged(verdict.splitlines()[-1])
            for row in self._db.execute("SELECT key, crc, value FROM records"):
                self._checked(*row)

    def copy_to(self, path: Path) -> None:
        """As it stands at one instant, whatever its owner is writing. Damage is never copied."""
        self.check()
        with self._explained(), replacing(path, secret=True) as copy:
            self._db.execute("VACUUM INTO CAST(? AS TEXT)", (os.fsencode(copy.absolute()),))

    def take_snapshot(self) -> None:
        with self._in_turn():
            self._empty_journal()  # So that the file alone is never older than its snapshot.
            self.copy_to(self.path.with_name(SNAPSHOT))
        self.changed = False

    def _empty_journal(self) -> None:
        """If a reader is in the way, each commit tries again."""
        with self._in_turn(), self._explained():
            self._db.execute("PRAGMA busy_timeout = 0")
            busy, _, _ = self._db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()
            self._db.execute(f"PRAGMA busy_timeout = {_BUSY_SECONDS * 1000}")
        self._journal_has_secrets = bool(busy)

    def _take_turn(self) -> None:
        """Commands write to an aggregator's records too, so writers take turns, by a lock.

        Before 3.51.3, SQLite can corrupt a file if one connection commits while another moves the
        journal into it, which its own locks allow.
        """
        if self._turn is None:
            self._turn = os.open(self.path.parent, os.O_RDONLY)
            fcntl.flock(self._turn, fcntl.LOCK_EX)

    def _end_turn(self) -> None:
        if self._turn is not None:
            os.close(self._turn)
        self._turn = None

    @contextmanager
    def _in_turn(self) -> Iterator[None]:
        had_it = self._turn is not None
        self._take_turn()
        try:
            yield
        finally:
            if not had_it:
                self._end_turn()

    def _begin(self) -> None:
        if not self._db.in_transaction:
            self._take_turn()
            self._db.execute("BEGIN IMMEDIATE")

    def _version(self) -> int:
        return int(self._db.execute("PRAGMA user_version").fetchone()[0])

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.DatabaseError as error:
            code = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT) & 0xFF
            if code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR):
                raise self._damaged(str(error)) from None
            raise StorageError(
                f"can't use {self.path}: {error}",
                "Free some disk space, and check that the disk is writable.",
            ) from None

    def _damaged(self, cause: str) -> DamagedStateError:
        return DamagedStateError(f"{self.path} is damaged: {cause}", _WAYS_BACK[self._owner])

    def get(self, key: str) -> bytes | None:
        with self._explained():
            row = self._db.execute(
                "SELECT crc, value FROM records WHERE key = ?", (key,)
            ).fetchone()
        return None if row is None else self._checked(key, *row)

    def _checked(self, key: str, crc: int, value: object) -> bytes:
        # SQLite does not notice a flipped bit inside a value, and SD cards flip them.
        if not isinstance(value, bytes) or zlib.crc32(value) != crc:
            raise self._damaged(f'its record "{key}" fails its checksum')
        return value

    def under(self, prefix: str) -> list[tuple[str, bytes]]:
        with self._explained():
            query = "SELECT key, crc, value FROM records WHERE key >= ? AND key < ? ORDER BY key"
            rows = self._db.execute(query, (prefix, prefix + "\U0010ffff")).fetchall()
        return [(row[0], self._checked(*row)) for row in rows]

    def names(self, prefix: str) -> list[str]:
        with self._explained():
            query = "SELECT key FROM records WHERE key >= ? AND key < ? ORDER BY key"
            return [key for (key,) in self._db.execute(query, (prefix, prefix + "\U0010ffff"))]

    def apply(self, save: Save) -> None:
        with self._explained():
            self._begin()
            self.changed, self._final = True, self._final or save.final
            writes = save.writes.items()
            self._db.executemany(
                "DELETE FROM records WHERE key = ?",
                [(key,) for key, value in writes if value is None],
            )
            self._db.executemany(
                "INSERT INTO records VALUES (?, ?, ?) ON CONFLICT (key) "
                "DO UPDATE SET crc = excluded.crc, value = excluded.value",
                [(key, zlib.crc32(value), value) for key, value in writes if value is not None],
            )

    def commit(self) -> None:
        final, self._final = self._final, False
        if keeps_snapshot := final and self._owner == "aggregator":
            self.apply(Save({_FINALS: (self.finals + 1).to_bytes(8)}))
        with self._explained():
            self._db.commit()
        if keeps_snapshot:
            self.take_snapshot()
        elif final or self._journal_has_secrets:
            self._empty_journal()
        self._end_turn()

    def commit_saves(self, effects: Iterable[Save | E]) -> list[E]:
        """One commit for a core's `Save` effects. Returns the others, once that is on disk."""
        others: list[E] = []
        for effect in effects:
            if isinstance(effect, Save):
                self.apply(effect)
            else:
                others.append(effect)
        self.commit()
        return others

    def freeze(self) -> None:
        """Until the next `commit`, read the state as it is now, whatever its owner writes."""
        self._db.execute("BEGIN")

    def close(self) -> None:
        """Whatever was not committed is dropped, as in a crash."""
        self._db.close()
        self._end_turn()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
