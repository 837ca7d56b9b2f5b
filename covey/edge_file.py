"""Reads a graph's edges from a CSV file, which is a list or a matrix."""

import math
from collections.abc import Iterator
from pathlib import Path

from covey.encoding import decode_text
from covey.errors import InputError
from covey.job.topology import MOST_EDGES
from covey.logs.cells import SEPARATORS, is_comment, split, trimmed
from covey.logs.numbers import read_number

MOST_BYTES = 16 << 20
_STARTS = {"from", "source", "src", "device", "sensor", "node", "start", "origin"}
_ENDS = {"to", "target", "dst", "neighbour", "neighbor", "end", "destination"}
_DISTANCES = "dist", "cost", "length"
_FORMS = "Write a row `a,b` or `a,b,weight` for each edge, or a square matrix of weights."

_Edges = Iterator[tuple[str, str, str]]


def read_edges(path: Path, names: Path | None) -> list[tuple[str, str, float]]:
    """Each pair of devices once, with the larger weight if the file has it both ways."""
    rows, found = _rows(path), dict[tuple[str, str], float]()
    is_matrix = names or max(map(len, rows)) > 3 or not rows[0][0] or _is_small_matrix(rows)
    for a, b, cell in _of_matrix(path, rows, names) if is_matrix else _of_list(path, rows):
        weight = read_number(cell.replace(",", ".")) if cell else 0.0
        if weight is None or not 0 <= weight < math.inf:
            raise InputError(
                f'{path}: the edge between "{a:.100}" and "{b:.100}" has the weight "{cell:.40}"',
                "A weight is a number, larger for a closer neighbour. 0 or nothing is no edge.",
            )
        if weight and a != b:
            pair = min(a, b), max(a, b)
            found[pair] = max(weight, found.get(pair, 0))
        if len(found) > MOST_EDGES:
            raise InputError(f"{path} has over {MOST_EDGES:,} edges", "Keep only the closest.")
    if not found:
        raise InputError(f"{path} has no edge between two devices", _FORMS)
    return [(*pair, weight) for pair, weight in sorted(found.items())]


def _rows(path: Path) -> list[list[str]]:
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
    lines = lines[1:] if lines and lines[0].startswith("sep=") else lines
    separator = next((each for each in SEPARATORS if lines and each in lines[0]), ",")
    if not (rows := [cells for line in lines if (cells := trimmed(split(line, separator)))]):
        raise InputError(f"{path} is empty", _FORMS)
    return rows


def _is_number(cell: str) -> bool:
    return read_number(cell.replace(",", ".")) is not None


def _is_small_matrix(rows: list[list[str]]) -> bool:
    """Of two or three devices, under their names."""
    numbers = all(_is_number(cell) for row in rows[1:] for cell in row)
    is_square = len(rows) == len(rows[0]) + 1 and not any(map(_is_number, rows[0]))
    return numbers and is_square and not _is_header(rows[0], rows[1:])


def _is_header(first: list[str], rest: list[list[str]]) -> bool:
    """By its words, unless they are some device's name."""
    words = [cell.lower().rstrip("12_ ").removesuffix("_id") for cell in first]
    worded = words[0] in _STARTS and words[1:2] and words[1] in _STARTS | _ENDS
    named = {cell for row in rest for cell in row[:2]}
    return bool(worded or words[2:] == ["weight"]) and not named.intersection(first)


def _of_list(path: Path, rows: list[list[str]]) -> _Edges:
    first, *rest = rows
    titled = _is_header(first, rest) or (len(first) > 2 and not _is_number(first[2]))
    if titled and any(word in first[-1].lower() for word in _DISTANCES):
        raise InputError(
            f'{path} has a column "{first[-1]:.40}", but a closer device needs a larger weight',
            "Leave that column out, or give weights such as exp(-(distance / scale)²).",
        )
    for row in rest if titled else rows:
        if len(row) < 2 or not all(row[:2]):
            raise InputError(f'{path} has a row "{",".join(row):.80}" that is no edge', _FORMS)
        yield row[0], row[1], row[2] if len(row) > 2 else "1"


def _of_matrix(path: Path, rows: list[list[str]], names: Path | None) -> _Edges:
    """A header or a first column may name its devices."""
    size = max(map(len, rows))
    if not rows[0][0] and len(rows[0]) == len(rows) == size and not names:
        labelled = True  # An empty corner.
    else:
        labelled = not names and [row[0] for row in rows[1:]] == rows[0][1:]
    if labelled:
        across, down = rows[0][1:], [row[0] for row in rows[1:]]
        cells = [row[1:] for row in rows[1:]]
    elif names:
        listed = _rows(names)
        across = down = listed[0] if len(listed[0]) > 1 else [row[0] for row in listed]
        across = down = across[1:] if len(across) == len(rows) + 1 else across  # A time column.
        cells = rows
    else:
        across = down = rows[0]
        cells = rows[1:]
    if not names and not labelled and len(rows) == size:
        raise InputError(
            f"{path} is a matrix that does not name its devices",
            "Give it a header, or set graph.names to a file whose first line has their ids.",
        )
    if len(cells) != len(across) or max(map(len, cells)) > len(across):
        raise InputError(f"{path} has {len(cells):,} rows for {len(across):,} devices", _FORMS)
    if len({*across}) < len(across):
        raise InputError(f"{names or path} names a device twice", "Name each once.")
    for a, row in zip(down, cells, strict=True):
        yield from ((a, b, cell) for b, cell in zip(across, row, strict=False) if cell != "0")
