"""A state folder: one SQLite file of checksummed records, a lock, and a key."""

import fcntl
import os
import sqlite3
import time
import zlib
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Literal, Self, TypeVar

from covey.errors import CoveyError, InputError
from covey.events import Save
from covey.state.files import DATABASE, write_atomically
from covey.state.migrate import migrate
from covey.state.records import DamagedStateError, Records

FORMAT_VERSION = 3
E = TypeVar("E")

Owner = Literal["aggregator", "agent"]
_APPLICATION_IDS: dict[Owner, int] = {"aggregator": 0x43565953, "agent": 0x43565941}
_CACHE_KIB: dict[Owner, int] = {"aggregator": 16384, "agent": 128}


class StorageError(CoveyError):
    """The disk refused a read or a write. Nothing that was committed is lost."""


class FolderInUseError(InputError):
    """Another process holds the state folder's lock."""


class FolderLock:
    """Held by the one process that owns a folder. The kernel frees it when that process dies."""

    def __init__(self, path: Path, patience: float = 1.0) -> None:
        try:
            path.mkdir(parents=True, exist_ok=True)
            self._descriptor = os.open(path / "lock", os.O_RDWR | os.O_CREAT, 0o600)
        except OSError as error:
            raise InputError(
                f"can't use {path} as a state folder: {error.strerror}",
                "Give --state a folder that you can write to.",
            ) from None
        give_up = time.monotonic() + patience  # `covey status` holds it for an instant.
        while not _try_lock(self._descriptor):
            if time.monotonic() >= give_up:
                holder = os.read(self._descriptor, 20).decode(errors="replace").strip()
                self.close()
                raise FolderInUseError(
                    f"the state folder {path} is already in use, by process {holder}",
                    "Stop that process, or give this one its own folder with --state.",
                )
            time.sleep(0.02)
        with suppress(OSError):  # Only for the message above; a full disk must not stop a start.
            os.pwrite(self._descriptor, f"{os.getpid()}".encode().ljust(10), 0)

    def close(self) -> None:
        os.close(self._descriptor)


def _try_lock(descriptor: int, mode: int = fcntl.LOCK_EX) -> bool:
    try:
        fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def in_use(path: Path) -> bool:
    try:
        with (path / "lock").open("rb") as file:
            return not _try_lock(file.fileno(), fcntl.LOCK_SH)
    except FileNotFoundError:
        return False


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
            "Restore it from a backup, or delete it to make a new key (docs/security.md).",
        )
    path.chmod(0o600)
    return secret


class Database:
    """Writes gather in one transaction until `commit`, which waits for the disk.

    A folder of an older format is migrated, unless it is opened `to_read`: then only a copy is.
    """

    def __init__(
        self, folder: Path, owner: Owner, *, create: bool = False, to_read: bool = False
    ) -> None:
        self.path = folder / DATABASE
        if not self.path.exists():
            if not create:
                raise InputError(
                    f"{folder} holds no {owner}'s state",
                    "Give --state the folder that `covey serve` uses, once that has started.",
                )
            self.path.touch(0o600)  # SQLite gives its journal the same mode.
        with self._explained():
            self._db = sqlite3.connect(self.path, isolation_level=None, timeout=30)
            try:
                self._db.execute("PRAGMA synchronous = FULL")
                self._db.execute("PRAGMA journal_size_limit = 8000000")
                self._db.execute(f"PRAGMA cache_size = -{_CACHE_KIB[owner]}")
                self._check_format(owner, create, to_read)
            except BaseException:
                self._db.close()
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
            self._db.execute("BEGIN IMMEDIATE")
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
        with suppress(sqlite3.OperationalError):  # It needs room, and can wait for no reader.
            self._db.executescript("VACUUM; PRAGMA wal_checkpoint(TRUNCATE)")

    def copy_to(self, folder: Path) -> None:
        """As it stands at one instant, whatever its owner is writing."""
        (folder / DATABASE).touch(0o600)
        with self._explained(), closing(sqlite3.connect(folder / DATABASE)) as copy:
            self._db.backup(copy)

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
        return DamagedStateError(f"{self.path} is damaged: {cause}", "Restore it from a backup.")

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
            if not self._db.in_transaction:
                self._db.execute("BEGIN IMMEDIATE")
            for key, value in save.writes.items():
                if value is None:
                    self._db.execute("DELETE FROM records WHERE key = ?", (key,))
                else:
                    self._db.execute(
                        "INSERT INTO records VALUES (?, ?, ?) ON CONFLICT (key) "
                        "DO UPDATE SET crc = excluded.crc, value = excluded.value",
                        (key, zlib.crc32(value), value),
                    )

    def commit(self) -> None:
        with self._explained():
            self._db.commit()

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

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
