"""Tells whether a device's examples have changed enough to be worth summing again."""

import msgspec
import numpy as np

from covey.data.marks import hash_rows
from covey.data.view import Windows

_KEPT = 128
_LEAST_SHARE = 0.05
_VALUES_AT_ONCE = 1 << 14

_Sketch = dict[int, tuple[int, list[int]]]
"""For each class, its count and its smallest hashes: a bottom-k sketch."""


def sketch_examples(windows: Windows, indices: np.ndarray, targets: np.ndarray | None) -> bytes:
    """`targets` has a class number, or a row of values, for every window."""
    size = max(1, _VALUES_AT_ONCE // windows.take(indices[:1]).size)
    parts = (windows.take(indices[at : at + size]) for at in range(0, len(indices), size))
    keys = np.concatenate([hash_rows(each.reshape(len(each), -1)) for each in parts])
    groups = np.zeros(len(keys), np.int64)
    if targets is not None and targets.ndim == 1:
        groups = targets[indices]
    elif targets is not None:
        keys = hash_rows(np.ascontiguousarray(targets[indices], np.float32), keys)
    sketch: _Sketch = {}
    for group in np.unique(groups).tolist():
        own = np.unique(keys[groups == group] >> np.uint64(32))
        sketch[group] = len(own), own[:_KEPT].tolist()
    return msgspec.msgpack.encode(sketch)


def sketch_of_version(version: int) -> bytes:
    """One that differs wholly from that of any other version."""
    return msgspec.msgpack.encode({0: (_KEPT, [version])})


def has_changed(before: bytes, now: bytes, least: int) -> bool:
    """Whether a twentieth of some class's windows have come or gone, and `least` in all."""
    if before == now or not before:
        return before != now
    old, new = (msgspec.msgpack.decode(each, type=_Sketch) for each in (before, now))
    shares, windows = [], 0.0
    for group in old.keys() | new.keys():
        (had, old_keys), (has, new_keys) = (each.get(group, (0, [])) for each in (old, new))
        sample, both = sorted({*old_keys, *new_keys})[:_KEPT], {*old_keys} & {*new_keys}
        shares.append(sum(key not in both for key in sample) / len(sample))
        windows += shares[-1] * max(had, has)
    return max(shares) >= _LEAST_SHARE and windows >= least
