"""Merge rules that a few faulty devices can't steer, and a user's own.

The built-in ones give each device one vote, as a faulty device's example count means nothing.

The consensus rule tells faulty updates from merely unusual ones, so that a sound fleet loses
nothing. While devices have much to learn they pull the same way, and one that pulls against the
rest stands out. Later their updates are nearly at right angles, and direction says little. So each
device's agreement is remembered, weighted by how much there was to agree with. One whose labels
contradict the fleet's shows in another way, whenever it starts: its updates stay long while the
others shrink.
"""

import math
import runpy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np

from covey.codec import Vector
from covey.errors import InputError
from covey.job.aggregate import Aggregate
from covey.user_code import run_user_code

_LONGEST = 4.0
_LEAST_SHARE = 0.25
_LEAST_EVIDENCE = 0.04


class Agreement(msgspec.Struct, array_like=True):
    """How far one device's updates have pointed the way of the others'."""

    own: float = 0.0
    usual: float = 0.0
    """What the median device earned in the same rounds."""
    distrusted: bool = False


def trusted(
    changes: np.ndarray, lengths: np.ndarray, records: Sequence[Agreement], most: int
) -> np.ndarray:
    """A mask that leaves out up to `most` updates. It brings each device's record up to date."""
    products = (changes @ changes.T).astype(np.float64)
    sizes = np.sqrt(np.diag(products)) + 1e-30
    cosines = products / sizes / sizes[:, None]
    np.fill_diagonal(cosines, np.nan)
    agreements = np.nanmedian(cosines, 1) if len(changes) > 2 else np.zeros(len(changes))
    usual = max(0.0, float(np.median(agreements)))
    suspicion = lengths / (_LONGEST * np.median(lengths) + 1e-30)
    for index, record in enumerate(records):
        record.own += usual * float(agreements[index])
        record.usual += usual * usual
        if record.usual >= _LEAST_EVIDENCE:
            suspicion[index] = max(suspicion[index], 1 + _LEAST_SHARE - record.own / record.usual)
    kept = np.ones(len(changes), bool)
    worst = np.argsort(-suspicion, kind="stable")[:most]
    kept[worst] = suspicion[worst] <= 1
    for record, keep in zip(records, kept.tolist(), strict=True):
        record.distrusted = not keep
    return kept


_SIGNATURE = "Write `def merge(updates, examples): ...`, as docs/strategies.md shows."


@dataclass(frozen=True)
class Batch:
    """A round's updates, decoded, for a rule that needs them all at once."""

    changes: np.ndarray
    """A row for each update. A rule may write over it."""
    examples: np.ndarray
    faulty: float
    sparse: bool
    statistics: int = 0
    """The last columns, which are running statistics."""
    seed: int = 0
    lengths: Sequence[float] = ()
    """Before they were clipped."""
    agreements: Sequence[Agreement] = ()

    @property
    def distrusted(self) -> int:
        return min(math.ceil(self.faulty * len(self.changes) - 1e-9), (len(self.changes) - 1) // 2)


Rule = Callable[[Batch], Vector]


def _trimmed(batch: Batch, cut: int) -> Vector:
    """The mean of each coordinate, without its `cut` lowest and highest values.

    In sparse updates most of a coordinate's values are zero, and so would the result be. So they
    are first turned to a random basis, in which each is dense, and the result is turned back.
    """
    changes, size = batch.changes, batch.changes.shape[1] - batch.statistics
    signs = np.random.default_rng(batch.seed).choice(np.array([-1, 1], np.float32), size)
    if batch.sparse:
        for row in changes:
            row[:size] = _hartley(row[:size] * signs)
    changes.sort(0)
    middle = changes[cut : len(changes) - cut].mean(0, np.float64)
    if batch.sparse:
        middle[:size] = _hartley(middle[:size]) * signs
    return middle.astype(np.float32)


def _hartley(vector: np.ndarray) -> np.ndarray:
    """A rotation that is its own inverse."""
    spectrum = np.fft.fft(vector, norm="ortho")
    return spectrum.real - spectrum.imag


def _krum(batch: Batch) -> Vector:
    """Multi-Krum (Blanchard et al., 2017): the mean of those closest to their neighbours."""
    changes, count = batch.changes, len(batch.changes)
    products = (changes @ changes.T).astype(np.float64)
    lengths = np.diag(products)
    distances = np.sort(lengths[:, None] + lengths - 2 * products, 1)
    scores = distances[:, 1 : 1 + max(1, count - batch.distrusted - 2)].sum(1)
    closest = np.argsort(scores, kind="stable")[: count - batch.distrusted]
    return _mean_of(changes, np.isin(np.arange(count), closest))


def _consensus(batch: Batch) -> Vector:
    lengths = np.array(batch.lengths)
    return _mean_of(
        batch.changes, trusted(batch.changes, lengths, batch.agreements, batch.distrusted)
    )


def _mean_of(changes: np.ndarray, kept: np.ndarray) -> Vector:
    return (kept / kept.sum()).astype(np.float32) @ changes


_RULES: dict[str, Rule] = {
    "median": lambda batch: _trimmed(batch, (len(batch.changes) - 1) // 2),
    "trimmed_mean": lambda batch: _trimmed(batch, batch.distrusted),
    "krum": _krum,
    "consensus": _consensus,
}


def find_rule(settings: Aggregate) -> Rule:
    if settings.rule not in _RULES:
        check_rule(settings)
    return _RULES[settings.rule]


def check_rule(settings: Aggregate) -> None:
    """Read a user's rule and try it, so that it fails now and the core need open no file."""
    if settings.rule_is_file:
        rule = _load(Path(settings.rule))
        changes = np.random.default_rng(0).standard_normal((10, 100), np.float32)
        rule(Batch(changes, np.full(10, 100.0), settings.faulty, False))
        _RULES[settings.rule] = rule  # Only now does it replace one that works.


def _load(path: Path) -> Rule:
    if not path.is_file():
        raise InputError(f"{path} is not a file (aggregate.rule)", "Check the path.")
    merge = run_user_code(path, lambda: runpy.run_path(str(path)), _SIGNATURE).get("merge")
    if not callable(merge):
        raise InputError(f"{path} defines no function `merge`", _SIGNATURE)

    def rule(batch: Batch) -> Vector:
        def call() -> Vector:
            return np.array(merge(batch.changes, batch.examples), np.float32)

        merged = run_user_code(path, call, _SIGNATURE)
        if merged.shape != batch.changes.shape[1:] or not np.isfinite(merged).all():
            raise InputError(
                f"`merge` in {path} did not return one finite number for each weight", _SIGNATURE
            )
        return merged

    return rule
