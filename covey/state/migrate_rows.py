"""Reads `rows.db`, the store of format 1, so that its rows can move to the store of readings.

That store held one job's channels, already resampled, and not the logs or payloads that they came
from. So its rows stay parsed rows, under the names that the job gave them.
"""

import ast
import contextlib
import json
import sqlite3
from base64 import b64decode
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

_FILE = "rows.db"


class ParsedRows(msgspec.Struct):
    """Consecutive rows of one source, as the store of readings keeps those that were migrated."""

    times: bytes
    """float64. For a source with no time, the rows' numbers."""
    starts: bytes
    """bool: whether a new recording starts at the row, after a gap or with another group."""
    numbers: dict[str, bytes]
    """float32 columns, by name."""
    texts: dict[str, list[str]]
    tags: dict[str, bytes]
    """float32 columns that hold only the `tag_number` of each text."""
    timed: bool
    dated: bool
    zoned: bool
    date_order: str | None

    def __len__(self) -> int:
        return len(self.starts)


@dataclass(frozen=True)
class MigratedSource:
    """A log or the sensor topic, with what it takes to know the log again, and its rows."""

    name: str
    folder: str
    present: bool
    stamp: list[int] | None
    fingerprint: list[int] | None
    rows: Iterator[ParsedRows]


class DamagedRowsError(Exception):
    """`rows.db` can't be read to its end."""


def has_rows(folder: Path) -> bool:
    return (folder / _FILE).exists()


def read_sources(folder: Path) -> Iterator[MigratedSource]:
    """Each source, oldest first. Run its `rows` to their end before taking the next."""
    with _reading(), contextlib.closing(sqlite3.connect(folder / _FILE)) as db:
        db.execute("PRAGMA cache_size = -256")
        if not db.execute("SELECT 1 FROM sqlite_master WHERE name = 'pieces'").fetchone():
            return  # It was made, and never written to.
        for (text,) in db.execute("SELECT text FROM settings").fetchall():
            root, kind, _, data = json.loads(text)
            pieces: dict[int, list[int]] = {}
            for id, record in db.execute("SELECT id, record FROM pieces ORDER BY id"):
                pieces.setdefault(json.loads(record)[0], []).append(id)
            for id, record in db.execute("SELECT id, record FROM sources ORDER BY id").fetchall():
                source = json.loads(record)
                if id in pieces:
                    yield MigratedSource(
                        source["name"],
                        _folder(root, source["name"]),
                        source["present"],
                        source["stamp"],
                        source["fingerprint"],
                        _rows(db, pieces[id], source, kind, data),
                    )


def remove_rows(folder: Path, keep_as: str | None = None) -> None:
    """Once its rows are safe. One that was damaged is kept, under the suffix `keep_as`."""
    if keep_as and has_rows(folder):
        (folder / _FILE).replace(folder / f"{_FILE}{keep_as}")
    for suffix in ("", "-wal", "-shm"):
        (folder / f"{_FILE}{suffix}").unlink(missing_ok=True)


@contextlib.contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except sqlite3.OperationalError:
        raise  # The disk is at fault, and not the file.
    except (
        sqlite3.DatabaseError,
        ValueError,
        LookupError,
        TypeError,
        msgspec.DecodeError,
    ) as error:
        raise DamagedRowsError(f"{_FILE} is damaged ({error})") from None


def _folder(root: str | None, name: str) -> str:
    """`root` is the `--data` of the time, which was the log itself or a folder above it."""
    if root is None or name.startswith("/"):
        return ""
    path = Path(ast.literal_eval(root))
    return str(path.parent if path.name == name and not path.is_dir() else path)


def _rows(
    db: sqlite3.Connection,
    pieces: list[int],
    source: dict[str, Any],
    kind: str,
    data: dict[str, Any],
) -> Iterator[ParsedRows]:
    with _reading():
        channels, target = data["channels"], data["target"]
        dtype = np.dtype(
            [("time", "f8"), ("target", "f4"), ("values", "f4", (len(channels),)), ("first", "?")]
        )
        expected, timed = -1, None
        for id in pieces:
            query = db.execute("SELECT record, rows FROM pieces WHERE id = ?", (id,))
            record, raw = query.fetchone()
            rows, first = np.frombuffer(raw, dtype), json.loads(record)[1]
            starts = rows["first"].copy()
            starts[0] |= first != expected  # The size limit removed the rows in between.
            expected = first + len(rows)
            timed = _is_timed(source, rows["time"], first) if timed is None else timed
            numbers = {name: rows["values"][:, at].tobytes() for at, name in enumerate(channels)}
            texts, tags = {}, {}
            if target and kind == "class":
                codes = np.nan_to_num(rows["target"], nan=-1).astype(np.intp)
                texts[target] = np.array([*source["labels"], ""], object)[codes].tolist()
            elif target and kind == "tag":
                tags[target] = rows["target"].tobytes()
            elif target and kind != "none":
                numbers.setdefault(target, rows["target"].tobytes())
            yield ParsedRows(
                rows["time"].tobytes(),
                starts.tobytes(),
                numbers,
                texts,
                tags,
                timed,
                dated=source["start"] is not None,
                zoned=source["zoned"],
                date_order=source["date_order"],
            )


def _is_timed(source: dict[str, Any], times: np.ndarray, first: int) -> bool:
    if source["saved"]:
        return msgspec.msgpack.decode(b64decode(source["saved"]))["place"]["clock"] is not None
    numbered = np.array_equal(times, first + 1 + np.arange(len(times)))
    return source["name"].startswith("/") or not numbered
