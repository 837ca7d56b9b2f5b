"""Checks a round's updates and merges them: outliers are capped, then the job's rule is applied."""

import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from covey.codec import LARGEST_CHANGE, Codec
from covey.codec.sums import Sum, Terms, terms_of
from covey.errors import GarbageError
from covey.job.aggregate import Aggregate
from covey.profile import OUTLIER_FACTOR, cap_for, credible
from covey.stages.rules import Agreement, Batch, find_rule
from covey.wire.answers import Update
from covey.wire.chunks import size_of

_PLAIN = Aggregate()
_ORDINARY_LENGTH = 1.0


@dataclass(frozen=True, slots=True)
class Merged:
    """The result of merging some updates."""

    mean: np.ndarray
    """float64, if the rule is the mean."""
    loss: float
    examples: int
    capped: list[bool]
    """For each update, whether its size or its example count was cut down."""
    outsized: list[bool]
    """Whether it is also longer than its device had cause for."""


def _payload(update: Update) -> bytes:
    assert isinstance(update.payload, bytes)
    return update.payload


class RunningSum:
    """Checks updates and adds them up as they come, so that each is decoded only once."""

    def __init__(self, codec: Codec) -> None:
        self._codec, self.total = codec, Sum(codec)
        self.claims: dict[Hashable, tuple[int, float, float]] = {}
        """Each one's examples, length and loss."""

    def take(self, sender: Hashable, update: Update, freshness: float = 1.0) -> str:
        """Adds the update, or says why it must not be merged."""
        if not update.examples or not abs(update.loss) < math.inf:
            return "it claims no examples, or a loss that is not a number"
        try:
            terms = terms_of(self._codec, _payload(update))
        except GarbageError as error:
            return str(error)
        if (length := terms.length) > LARGEST_CHANGE and _is_absurd(terms):
            return "it is far too large to be sound"
        self.total.add(terms, update.examples * freshness)
        self.claims[sender] = update.examples, length, update.loss
        return ""

    def is_of(self, senders: Sequence[Hashable]) -> bool:
        """Whether it has just their updates. If so, the claims are put in their order."""
        if same := self.claims.keys() == set(senders):
            self.claims = {sender: self.claims[sender] for sender in senders}
        return same


def _is_absurd(terms: Terms) -> bool:
    # A variance is a square.
    limits = (terms.values, LARGEST_CHANGE), (terms.statistics[1], LARGEST_CHANGE**2)
    return any(len(values) and np.abs(values).max() > most for values, most in limits)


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
    running: RunningSum | None = None,
) -> Merged:
    """The mean holds one update in memory at a time. Given their `running` sum, it reads them only
    if one is cut."""
    if running is None:
        running = RunningSum(codec)
        ages = freshness if isinstance(freshness, Sequence) else itertools.repeat(freshness)
        for index, (update, fresh) in enumerate(zip(updates(), ages, strict=False)):
            fault = running.take(index, update, fresh)
            assert not fault, fault
    total, claims = running.total, running.claims.values()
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
        mean = total.total() / weights.sum()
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
