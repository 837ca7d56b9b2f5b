"""Tells an edit of a file from a new recording that was saved over it, by what the two hold."""

import numpy as np

from covey.data.cache import CachedSource, RowCache
from covey.data.likeness import is_noisy, share_noise


def hide_revised(cache: RowCache, old: CachedSource, new: CachedSource) -> None:
    """Leave out of the view whatever a file's new content revises of its old."""
    if old.start is None or old.end is None or new.start is None or new.end is None:
        whole = _is_same_recording(cache, old, new)
    else:
        whole = new.start == old.start or (new.start < old.start and old.end <= new.end)
        if new.start < old.end and old.start < new.end and old.revised != (new.start, new.end):
            old.revised = new.start, new.end
            cache.version += 1
            cache.save(old)
    if whole:
        rows = old.rows
        cache.truncate(old, 0)
        old.superseded, old.rows, old.saved = True, rows, None
        cache.save(old)


def _is_same_recording(cache: RowCache, old: CachedSource, new: CachedSource) -> bool:
    """Whether the two agree row for row, but for labels, a few cells, or some channels."""
    earlier = {piece.first: piece for piece in cache.pieces[old.id]}
    compared = varied = False
    for piece in (each for each in cache.pieces[new.id] if each.first in earlier):
        rows = min(piece.rows, earlier[piece.first].rows)
        one, other = (cache.read(each, 0, rows)["values"] for each in (piece, earlier[piece.first]))
        if share_noise(one, other):
            return True
        equal = (one == other).all(1)
        # Two recordings of a machine at rest agree too, so only rows that change count.
        changes = np.r_[False, (one[1:] != one[:-1]).any(1) | (other[1:] != other[:-1]).any(1)]
        if equal[changes if changes.any() else slice(None)].mean() < 0.9:
            return False
        if equal.all() and is_noisy(one):
            return True
        compared, varied = True, varied or bool(changes.any())
    return compared and (new.rows == old.rows or (varied and new.rows > old.rows))
