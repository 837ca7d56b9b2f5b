"""Reads a graph's edges from a CSV file, which is a list or a matrix."""

import itertools
import math
import re
from collections.abc import Iterator
from pathlib import Path

from covey.encoding import decode_text
from covey.errors import InputError
from covey.job.topology import MOST_EDGES
from covey.logs.cells import SEPARATORS, is_comment, is_total, split, trimmed
from covey.logs.numbers import read_number

MOST_BYTES = 16 << 20
_END = re.compile(
    r"(from|to|source|target|src|dst|origin|destination|start|end|neighbou?r|device|sensor|node)"
    r"[ _]?(id|[12ab])?",
    re.IGNORECASE,
)
_DISTANCE = re.compile("dist|cost|length", re.IGNORECASE)
_FORMS = "Write a row `a,b` or `a,b,weight` for each edge, or a square matrix of weights."

_Rows = list[list[str]]
_Edges = Iterator[tuple[str, str, str]]


def read_edges(path: Path, names: Path | None) -> list[tuple[str, str, float]]:
    """Each pair of devices once, with the larger weight if the file has it both ways."""
    rows = [*itertools.dropwhile(lambda row: len(row) < 2, _rows(path))]  # After any title.
    if not rows:
        raise InputError(f"{path} has no edge", _FORMS)
    found: dict[tuple[str, str], float] = {}
    for a, b, cell in (each for each in _edges(path, rows, names) if each[0] != each[1]):
        if (weight := _number(cell)) is None or not 0 <= weight < math.inf:
            raise InputError(
                f'{path}: the edge between "{a:.100}" and "{b:.100}" has the weight "{cell:.40}"',
                "A weight is a plain number, larger for a closer neighbour. 0 is no edge.",
            )
        if weight:
            pair = min(a, b), max(a, b)
            found[pair] = max(weight, found.get(pair, 0))
        if len(found) > MOST_EDGES:
            raise InputError(f"{path} has over {MOST_EDGES:,} edges", "Keep only the closest.")
    if not found:
        raise InputError(f"{path} has no edge between two devices", _FORMS)
    return [(*pair, weight) for pair, weight in sorted(found.items())]


def _rows(path: Path) -> _Rows:
    try:
        with path.open("rb") as file:
            raw = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise InputError(
            f"can't read {path} ([graph]): {error.strerror}", "Check the path."
        ) from None
    if len(raw) > MOST_BYTES:
        raise InputError(f"{path} is over {MOST_BYTES >> 20} MiB", "Give the edges as a list.")
    lines = [x for x in decode_text(raw).splitlines() if x.strip() and not is_comment(x)]
    sample = lines[:20]
    usual = (x for x in SEPARATORS if 2 * sum(x in line for line in sample) >= len(sample))
    separator = next(usual, ",")
    rows = (trimmed(split(line, separator)) for line in lines)
    return [row for row in rows if row and not is_total(row)]


def _number(cell: str) -> float | None:
    return read_number(cell.replace(",", "."))


def _edges(path: Path, rows: _Rows, names: Path | None) -> _Edges:
    (first, *rest), width = rows, max(map(len, rows))
    ends = [at for at, cell in enumerate(first) if _END.fullmatch(cell)]
    if names:
        listed = _rows(names) or [[]]
        devices = listed[0] if len(listed[0]) != 1 else [row[0] for row in listed]
        devices = devices[1:] if len(devices) == len(rows) + 1 else devices  # A time, or a title.
        return _of_matrix(path, devices, devices, rows)
    # A bare matrix that is symmetric has its first row for its first column too.
    both_ways = _number(first[0]) is None and sorted(first[1:]) == sorted(row[0] for row in rest)
    labelled = not first[0] or both_ways
    if labelled and len(ends) != 2 and len(first) > 2:
        return _of_matrix(path, first[1:], [row[0] for row in rest], [row[1:] for row in rest])
    if len(ends) == 2 and not {first[at] for at in ends} & {x for row in rest for x in row}:
        others = [at for at in range(len(first)) if at not in ends]
        weights = [at for at in others if "weight" in first[at].lower() or others == [2]]
        return _of_list(path, rest, [*ends, *weights[:1]], first)
    numbers = all(_number(cell) is not None for row in rest for cell in row)
    titled = width > 2 and _number(first[-1]) is None
    if (
        numbers
        and len(rest) == len(first)
        and (width > 3 or all(_number(x) is None for x in first))
    ):
        return _of_matrix(path, first, first, rest)
    if width > 3:
        raise InputError(
            f"{path} is no list with the columns from and to, nor a matrix that names its devices",
            "Give it a header, or set graph.names to a file whose first line has their ids.",
        )
    return _of_list(path, rest if titled else rows, [*range(width)], first if titled else [])


def _of_list(path: Path, rows: _Rows, columns: list[int], header: list[str]) -> _Edges:
    name = header[columns[2]] if len(columns) > 2 and header[columns[2] :] else ""
    if _DISTANCE.search(name):
        raise InputError(
            f'{path} has a column "{name:.40}", but a closer device needs a larger weight',
            "Leave that column out, or give weights such as exp(-(distance / scale)²).",
        )
    for row in rows:
        a, b, weight, *_ = *(row[at] if at < len(row) else "" for at in columns), "1"
        if not (a and b):
            raise InputError(f'{path} has a row "{",".join(row):.80}" that is no edge', _FORMS)
        yield a, b, weight


def _of_matrix(path: Path, across: list[str], down: list[str], rows: _Rows) -> _Edges:
    if len(rows) != len(across) or max(map(len, rows), default=0) > len(across):
        raise InputError(f"{path} has {len(rows):,} rows for {len(across):,} devices", _FORMS)
    if len({*across}) < len(across):
        raise InputError(f"the matrix in {path} names a device twice", "Name each once.")
    for a, row in zip(down, rows, strict=True):
        yield from ((a, b, x) for b, x in zip(across, row, strict=False) if x not in ("", "0"))
