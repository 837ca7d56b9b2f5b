"""Finds pairs of rows that may be one reading, without holding every row in memory.

Two kinds of key are looked up. One is the largest of each few marks: winnowing (Schleimer,
Wilkerson and Aiken 2003), by which any long overlap has a key on both sides. The other is the
first and last rows of each recording, as even the shortest overlap starts and ends with those.
A recording also has keys for the outline of its start, which rounding leaves as it is.
"""

from typing import NamedTuple

import numpy as np

from covey.data.cache import Piece
from covey.data.marks import hash_rows, rolling_hash
from covey.data.table import CachedTable

EDGE_ROWS = 4
_WINNOWED = 32
_OUTLINED = np.arange(48).reshape(6, 8)


class _Keyed(NamedTuple):
    """Some rows, each with a key."""

    keys: np.ndarray
    rows: np.ndarray


class _PieceKeys(NamedTuple):
    """What is remembered of a piece, so that it is read only when it changes."""

    firsts: np.ndarray
    marks: _Keyed
    edges: np.ndarray
    outlines: _Keyed


class SeedIndex:
    """The recordings and keys of a table of whole pieces."""

    def __init__(self) -> None:
        self._pieces: dict[Piece, _PieceKeys] = {}
        self._edges = np.zeros(0, np.uint64)
        self._hits: dict[Piece, _Keyed] = {}
        """The rows that have one of the `_edges` as a key."""
        self.recordings = np.zeros(1, np.int64)
        """The position at which each starts, and then the table's end."""

    def update(self, table: CachedTable) -> None:
        self._table, known, follows = table, self._pieces, None
        self._pieces, starts = {}, [table.firsts[-1:]]
        for (piece, _, _), base in zip(table.stretches, table.firsts, strict=False):
            self._pieces[piece] = keys = known.get(piece) or self._keys_of(piece)
            broken = follows != (piece.source, piece.first)
            starts += [base + keys.firsts, np.full(int(broken), base)]
            follows = piece.source, piece.first + piece.rows
        self.recordings = np.unique(np.concatenate(starts))

    def pairs(self) -> np.ndarray:
        """int64 [n, 2]: the position of a row and of an earlier one, in order."""
        sources = self._table.cache.sources
        untimed = np.array([not sources[piece.source].own_clock for piece in self._pieces])
        if len(self.recordings) < 3 and not untimed.any():
            return np.zeros((0, 2), np.int64)
        marks = self._rare([keys.marks for keys in self._pieces.values()], untimed)
        edges = self._rare(self._edge_hits(), untimed)
        bounds = self.recordings
        at_edge = np.isin(edges.rows, np.r_[bounds, bounds - 1, bounds - EDGE_ROWS])
        at_edges = _with_first(edges, at_edge)
        ends = np.minimum(at_edges + EDGE_ROWS - 1, len(self._table) - 1)
        outlines = self._rare([keys.outlines for keys in self._pieces.values()], untimed)
        alike = [_with_first(each, np.ones(len(each.rows), bool)) for each in (marks, outlines)]
        found = np.concatenate([*alike, at_edges, ends])
        found = np.sort(found, axis=1)[:, ::-1]
        found = found[found[:, 0] > found[:, 1]]
        return np.asarray(found[np.lexsort((found[:, 1], found[:, 0]))])

    def _keys_of(self, piece: Piece) -> _PieceKeys:
        rows = self._table.cache.read(piece)
        firsts = np.flatnonzero(rows["first"])
        bounds = np.r_[firsts, 0, len(rows)]
        edges = [np.zeros(0, np.uint64)]
        for keys in self._row_keys(piece, rows):
            places = np.r_[bounds, bounds - 1 - (len(rows) - len(keys))]
            edges.append(keys[places[(places >= 0) & (places < len(keys))]])
        marks = _winnow(rows["mark"] * ~rows["first"])
        return _PieceKeys(firsts, marks, np.concatenate(edges), _outlines(rows["values"], firsts))

    def _row_keys(self, piece: Piece, rows: np.ndarray) -> list[np.ndarray]:
        readings = hash_rows(rows["values"])
        keys = [rolling_hash(readings, EDGE_ROWS)]
        if self._table.cache.sources[piece.source].dated:
            moments = np.rint(rows["time"] * 1e3).astype(np.int64).view(np.uint64)
            keys += [moments, moments + readings]
        return keys

    def _edge_hits(self) -> list[_Keyed]:
        edges = np.unique(np.concatenate([keys.edges for keys in self._pieces.values()]))
        known = self._hits if np.array_equal(edges, self._edges) else {}
        self._edges = edges
        self._hits = {piece: known.get(piece) or self._hits_in(piece) for piece in self._pieces}
        return list(self._hits.values())

    def _hits_in(self, piece: Piece) -> _Keyed:
        found = []
        for keys in self._row_keys(piece, self._table.cache.read(piece)):
            nearest = self._edges.searchsorted(keys) % max(1, len(self._edges))
            rows = np.flatnonzero(self._edges[nearest] == keys) if len(self._edges) else nearest[:0]
            found.append(_Keyed(keys[rows], rows))
        return _Keyed(*map(np.concatenate, zip(*found, strict=True)))

    def _rare(self, parts: list[_Keyed], untimed: np.ndarray) -> _Keyed:
        """In order of key. One that recurs within a recording is a pattern, and shows nothing."""
        keys = np.concatenate([part.keys for part in parts])
        rows = np.concatenate([p.rows + b for p, b in zip(parts, self._table.firsts, strict=False)])
        order = np.argsort(keys, kind="stable")
        keys, rows = keys[order], rows[order]
        homes = self.recordings.searchsorted(rows, "right")
        again = (keys[1:] == keys[:-1]) & (homes[1:] == homes[:-1])
        # With no clock to go back, a log that was appended to itself is one recording.
        lenient = untimed[self._table.firsts.searchsorted(rows[1:], "right") - 1]
        pattern = again & (~lenient | np.r_[False, again[:-1]])
        rare = ~np.isin(keys, keys[1:][pattern])
        return _Keyed(keys[rare], rows[rare])


def _outlines(values: np.ndarray, firsts: np.ndarray) -> _Keyed:
    """Where the first two channels peak in each of a recording's first blocks, and dip."""
    firsts = firsts[np.diff(firsts, append=len(values)) >= _OUTLINED.size]
    blocks = values[:, :2][firsts[:, None, None] + _OUTLINED]
    places = np.concatenate([blocks.argmax(2), blocks.argmin(2) + _OUTLINED.size])
    places = places.reshape(len(places), len(_OUTLINED) * blocks.shape[3]).astype(np.float32)
    return _Keyed(hash_rows(places), np.tile(firsts, 2))


def _winnow(marks: np.ndarray) -> _Keyed:
    rows = np.flatnonzero((marks != 0) & (marks != np.r_[0, marks[:-1]]))
    margin = np.zeros(_WINNOWED - 1, marks.dtype)
    largest = np.r_[margin, marks[rows], margin]
    for step in (1 << power for power in range(_WINNOWED.bit_length() - 1)):
        largest = np.maximum(largest[:-step], largest[step:])
    rows = rows[np.isin(marks[rows], largest)]
    # A third time is enough to show a pattern.
    rows = rows[np.argsort(marks[rows], kind="stable")]
    rows = rows[np.arange(len(rows)) < marks[rows].searchsorted(marks[rows]) + 3]
    return _Keyed(marks[rows], rows.astype(np.int32))


def _with_first(keyed: _Keyed, among: np.ndarray) -> np.ndarray:
    """Each row beside the first row that has its key and is `among` those marked."""
    keys, rows = keyed.keys[among], keyed.rows[among]
    if not len(keys):
        return np.zeros((0, 2), np.int64)
    first = keys.searchsorted(keyed.keys) % len(keys)
    paired = (keys[first] == keyed.keys) & (rows[first] != keyed.rows)
    return np.stack([keyed.rows[paired], rows[first[paired]]], 1)
