"""Puts rows in order in bounded memory. What does not fit goes through a temporary database."""

import contextlib
import itertools
import sqlite3
from collections.abc import Iterable, Iterator

import numpy as np

_MEMORY_BYTES = 4 << 20


def in_order(batches: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """The records sorted by "group", then "time". Groups and ties keep their first order."""
    batches, held, size = iter(batches), [], 0
    ranks: dict[int, int] = {}
    for batch in batches:
        held.append(batch)
        size += batch.nbytes
        if size > _MEMORY_BYTES:
            yield from _on_disk(itertools.chain(held, batches), batch.dtype, ranks)
            return
    if held:
        records = np.concatenate(held)
        yield records.take(np.lexsort((records["time"], _ranks(records, ranks))))


def _ranks(records: np.ndarray, ranks: dict[int, int]) -> np.ndarray:
    groups, first, codes = np.unique(records["group"], return_index=True, return_inverse=True)
    for group in groups[first.argsort()].tolist():
        ranks.setdefault(group, len(ranks))
    return np.array([ranks[group] for group in groups.tolist()], np.int64)[codes]


def _on_disk(
    batches: Iterable[np.ndarray], dtype: np.dtype, ranks: dict[int, int]
) -> Iterator[np.ndarray]:
    with contextlib.closing(sqlite3.connect("")) as database:
        database.execute("CREATE TABLE records (rank INTEGER, time REAL, record BLOB)")
        for batch in batches:
            raw = np.ascontiguousarray(batch).view(f"V{dtype.itemsize}").tolist()
            rows = zip(_ranks(batch, ranks).tolist(), batch["time"].tolist(), raw, strict=True)
            database.executemany("INSERT INTO records VALUES (?, ?, ?)", rows)
        cursor = database.execute("SELECT record FROM records ORDER BY rank, time, rowid")
        while found := cursor.fetchmany(1 + (1 << 19) // dtype.itemsize):
            yield np.frombuffer(bytearray().join(record for (record,) in found), dtype)


class DistinctTimes:
    """Counts how many different times it is given."""

    def __init__(self) -> None:
        self._database: sqlite3.Connection | None = None

    def add(self, times: np.ndarray) -> None:
        if self._database is None:
            self._database = sqlite3.connect("")
            self._database.execute("CREATE TABLE times (time REAL PRIMARY KEY) WITHOUT ROWID")
        rows = np.unique(times)[:, None].tolist()
        self._database.executemany("INSERT OR IGNORE INTO times VALUES (?)", rows)

    def count(self) -> int:
        """The number of different times. Call it once: it closes the database."""
        if self._database is None:
            return 0
        with contextlib.closing(self._database) as database:
            return int(database.execute("SELECT count(*) FROM times").fetchone()[0])
