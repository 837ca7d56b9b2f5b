"""Checks a round's updates and merges them: outliers are capped, then the job's rule is applied."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from covey.codec import LARGEST_CHANGE, Codec, Vector
from covey.codec.sums import Sum, terms_of
from covey.errors import GarbageError
from covey.job.aggregate import Aggregate
from covey.profile import OUTLIER_FACTOR, cap_for, credible
from covey.stages.rules import Agreement, Batch, find_rule
from covey.wire.answers import Update
from covey.wire.chunks import INLINE_BYTES, size_of

_PLAIN = Aggregate()
_SCREENED_AT_ONCE = 1024
_ORDINARY_LENGTH = 1.0


@dataclass(frozen=True, slots=True)
class Merged:
    """The result of merging some updates."""

    mean: Vector
    loss: float
    examples: int
    capped: list[bool]
    """For each update, whether its size or its example count was cut down."""
    outsized: list[bool]
    """Whether it is also longer than its device had cause for."""


def _payload(update: Update) -> bytes:
    assert isinstance(update.payload, bytes)
    return update.payload


def _flaw_in(payload: bytes, codec: Codec) -> str:
    try:
        terms = terms_of(codec, payload)
    except GarbageError as error:
        return str(error)
    # A variance is a square.
    limits = (terms.values, LARGEST_CHANGE), (terms.statistics[1], LARGEST_CHANGE**2)
    absurd = any(len(values) and np.abs(values).max() > most for values, most in limits)
    return "it is far too large to be sound" if absurd else ""


_recent_flaw_in = functools.lru_cache(_SCREENED_AT_ONCE)(_flaw_in)


def fault_in_update(update: Update, codec: Codec) -> str:
    """Why an update must not be merged, if it must not."""
    if not update.examples or not abs(update.loss) < math.inf:
        return "it claims no examples, or a loss that is not a number"
    payload = _payload(update)
    return (_recent_flaw_in if len(payload) <= INLINE_BYTES else _flaw_in)(payload, codec)


def _outsized(norms: np.ndarray, examples: np.ndarray, losses: np.ndarray) -> list[bool]:
    """A sound update is long if its device has more to learn than the rest, or more to learn from.

    And once a fleet has converged, ten times the usual may still be next to nothing.
    """
    with np.errstate(over="ignore", invalid="ignore"):  # A device may claim any loss.
        more = [np.maximum(1, each / max(np.median(each), 1e-30)) for each in (losses, examples)]
        allowed = cap_for(norms.tolist()) * more[0] * more[1]
    return list(norms > np.maximum(_ORDINARY_LENGTH, allowed))


def merge(
    updates: Callable[[], Iterable[Update]],
    codec: Codec,
    settings: Aggregate = _PLAIN,
    freshness: Sequence[float] | float = 1.0,
    seed: int = 0,
    device_counts: Sequence[int] | int = 1,
    agreements: Sequence[Agreement] = (),
) -> Merged:
    """The mean holds one update in memory at a time, and reads them twice only if one is cut."""
    total, claims = Sum(codec), []
    ages = freshness if isinstance(freshness, Sequence) else itertools.repeat(freshness)
    for update, fresh in zip(updates(), ages, strict=False):
        terms = terms_of(codec, _payload(update))
        claims.append((update.examples, terms.length, update.loss))
        if settings.rule == "mean":
            total.add(terms, update.examples * fresh)
    examples, norms, losses = (np.array(part, float) for part in zip(*claims, strict=True))
    weights, absurd = credible(examples.tolist(), device_counts), cap_for(norms.tolist())
    longest = absurd * settings.cap / OUTLIER_FACTOR
    scales = np.divide(longest, norms, out=np.ones_like(norms), where=norms > longest) * freshness
    capped = ((weights < examples) | (norms > max(absurd, longest))).tolist()
    outsized = _outsized(norms, weights, losses)
    if settings.rule == "mean":
        if any(capped) or norms.max() > longest:
            total = Sum(codec)
            for update, factor in zip(updates(), weights * scales, strict=True):
                total.add(terms_of(codec, _payload(update)), factor)
        mean = (total.total() / weights.sum()).astype(np.float32)
        loss = float(weights / weights.sum() @ losses)
        return Merged(mean, loss, round(weights.sum()), capped, outsized)
    changes, sparse = np.empty((len(norms), codec.size), np.float32), False
    for row, update, scale in zip(changes, updates(), scales, strict=True):
        row[:] = codec.decode(_payload(update)) * scale
        sparse |= size_of(update.payload) < codec.lossless_bytes
    batch = Batch(
        changes,
        weights,
        settings.faulty,
        sparse,
        len(codec.statistics),
        seed,
        norms.tolist(),
        agreements or [Agreement() for _ in norms],
    )
    return Merged(
        find_rule(settings)(batch), float(np.median(losses)), round(weights.sum()), capped, outsized
    )
