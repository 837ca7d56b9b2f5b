"""Copies what can still be read of a damaged SQLite file into a new one."""

import contextlib
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_LAST_ROW = (1 << 63) - 1


def set_aside(path: Path) -> Path:
    """Rename a database and its journal. One that was set aside before is kept too."""
    names = (f"damaged-{'' if n == 1 else f'{n}-'}{path.name}" for n in range(1, _LAST_ROW))
    aside = next(each for each in map(path.with_name, names) if not each.exists())
    for suffix in ("-wal", "-shm", ""):
        with contextlib.suppress(FileNotFoundError):
            Path(f"{path}{suffix}").replace(f"{aside}{suffix}")
    return aside


def readable_rows(path: Path, table: str) -> Iterator[tuple[Any, ...]]:
    """A table's rows. Past a damaged page, it looks further and further on for the next."""
    query, at, failures = f"SELECT rowid, * FROM {table} WHERE rowid >= ? LIMIT 1", 0, 0
    with contextlib.closing(sqlite3.connect(path)) as db:
        while at <= _LAST_ROW:
            try:
                row = db.execute(query, (at,)).fetchone()
            except sqlite3.DatabaseError:
                at, failures = at + (1 << failures // 16), failures + 1
                continue
            if row is None:
                return
            yield row[1:]
            at, failures = max(at, row[0]) + 1, 0
