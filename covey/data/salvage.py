"""Copies what can still be read of a damaged store of readings into a new one."""

import contextlib
import os
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from covey.data.disk import (
    READ_ERRORS,
    DamageError,
    connect,
    from_json,
    is_damage,
    to_json,
    unpacked,
)
from covey.data.sources import TOPIC, CopyPoint, StoredSource
from covey.state.files import sync

_LAST_ROW = (1 << 63) - 1
_ROWS_A_COMMIT = 100


def move(path: Path, to: Path) -> None:
    """Rename a database and its journal."""
    Path(f"{path}-shm").unlink(missing_ok=True)
    for suffix in ("-wal", ""):
        with contextlib.suppress(FileNotFoundError):
            Path(f"{path}{suffix}").replace(f"{to}{suffix}")
    sync(path.parent)


def name_aside(path: Path) -> Path:
    """A free name for a damaged file, as one that was set aside before is kept too."""
    names = (f"damaged-{'' if n == 1 else f'{n}-'}{path.name}" for n in range(1, _LAST_ROW))
    return next(each for each in map(path.with_name, names) if not each.exists())


def mend_first_page(path: Path, schema: str) -> None:
    """Write the page that says where the tables start, which is the same in each such file.

    Without it SQLite reads none of the others, and deletes the journal of an empty file.
    """
    sample = path.with_name(f".{path.name}.sample")
    sample.unlink(missing_ok=True)
    with contextlib.closing(connect(sample)) as db:
        db.executescript(schema)
        page = bytearray(db.serialize()[: db.execute("PRAGMA page_size").fetchone()[0]])
    sample.unlink()
    page[28:32] = bytes(4)  # With no count of its pages, a file is as long as it is.
    with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
        file.write(page)


def copy_readable(old: Path, db: sqlite3.Connection, known: list[StoredSource]) -> None:
    """The `known` sources need not be readable."""
    sources = {}
    for _, record in _readable_rows(old, "sources"):
        with contextlib.suppress(*READ_ERRORS):
            source = from_json(record, StoredSource)
            sources[source.id] = source
    sources |= {source.id: source for source in known}
    for table in ("facts", "labelled", "births", "chunks"):
        for count, row in enumerate(_readable_rows(old, table), 1):
            if None not in row and (table != "chunks" or _can_keep(row[1], row[-1], sources)):
                db.execute(f"REPLACE INTO {table} VALUES (?{',?' * len(row[1:])})", row)
            if not count % _ROWS_A_COMMIT:
                db.commit()  # Or the journal would take as much room again.
    for source in sources.values():
        source.copied, source.resume = None, CopyPoint()  # Its file may have what was lost.
        db.execute("REPLACE INTO sources VALUES (?, ?)", (source.id, to_json(source)))
    db.commit()


def _can_keep(source: int, packed: bytes, sources: dict[int, StoredSource]) -> bool:
    """Payloads need nothing from their source's record, so one is added if that was lost."""
    try:
        content = unpacked(packed)
        if source not in sources:
            msgspec.msgpack.decode(content, type=list[tuple[str, bytes, float, bool]])
            sources[source] = StoredSource(source, TOPIC, kind="payloads")
    except (DamageError, msgspec.DecodeError):
        return False
    return True


def _readable_rows(path: Path, table: str) -> Iterator[tuple[Any, ...]]:
    """A table's rows. Past a damaged page, it looks further and further on for the next."""
    query, at, failures = f"SELECT rowid, * FROM {table} WHERE rowid >= ? LIMIT 1", 0, 0
    with contextlib.closing(sqlite3.connect(path)) as db:
        db.text_factory = bytes.decode
        with contextlib.suppress(*READ_ERRORS):  # So that a file that was cut short is read.
            db.execute("PRAGMA writable_schema = ON")
        while at <= _LAST_ROW:
            try:
                row = db.execute(query, (at,)).fetchone()
            except READ_ERRORS as error:
                if not is_damage(error):
                    raise
                at, failures = at + (1 << failures // 16), failures + 1
                continue
            if row is None:
                return
            yield row[1:]
            at, failures = max(at, row[0]) + 1, 0
