"""What a model is compiled from: each device's summary, and the fleet's profile.

A device's word is not taken whole: a count far above the usual is capped, and absurd values are
left out of the normalisation.
"""

import statistics
from collections import Counter
from collections.abc import Sequence

import msgspec
import numpy as np
from msgspec.structs import replace

from covey.classes import class_numbers, merged_classes

OUTLIER_FACTOR = 10
_ABSURD = 50  # How many times the usual spread a device's values may lie from the rest.


class Summary(msgspec.Struct, frozen=True, array_like=True):
    """One device's data in a few numbers. Statistics cover its training rows only."""

    train: int
    """Windows to train on."""
    held_out: int
    """Windows kept back to score releases."""
    mean: tuple[float, ...]
    """One for each channel, in raw units."""
    std: tuple[float, ...]
    classes: dict[str, int] = {}
    """Training windows by class name. A class that is only held out counts 0."""
    target_mean: tuple[float, ...] = ()
    """One for each numeric target. For a forecast of channels, these two describe the change."""
    target_std: tuple[float, ...] = ()
    stillest: tuple[int, ...] = ()
    """Each channel's longest run of equal readings, in rows; 0 if it never changed."""


class Profile(msgspec.Struct, frozen=True, array_like=True):
    """The fleet's data. It fixes a model's normalisation and outputs."""

    mean: tuple[float, ...]
    scale: tuple[float, ...]
    """What each channel is divided by; never zero."""
    classes: tuple[str, ...] = ()
    class_counts: tuple[int, ...] = ()
    target_mean: tuple[float, ...] = ()
    target_scale: tuple[float, ...] = ()
    stillest: tuple[int, ...] = ()
    """As in a summary, for a device that is stiller than most."""


def is_constant(mean: np.ndarray, std: np.ndarray) -> np.ndarray:
    """What is left of a constant channel is rounding noise, which must not be magnified."""
    return std <= 1e-6 * np.abs(mean) + 1e-30


def cap_for(values: Sequence[float]) -> float:
    """The most that one device may claim: ten times what is usual among the devices."""
    usual = [value for value in values if value > 0]
    return OUTLIER_FACTOR * statistics.median_low(usual) if usual else 0.0


def credible(counts: Sequence[float], device_counts: Sequence[int] | int = 1) -> np.ndarray:
    """Claimed counts, capped. A gateway may claim as much as all the devices behind it."""
    cap = cap_for(np.divide(counts, device_counts).tolist())
    return np.minimum(np.array(counts, float), cap * np.array(device_counts))


def pool(summaries: Sequence[Summary], device_counts: Sequence[int] | int = 1) -> Summary:
    """As if one device had all their data. `device_counts` is how many devices each one is of."""
    weights = credible([summary.train for summary in summaries], device_counts)
    classes: Counter[str] = Counter()
    for summary, weight in zip(summaries, weights, strict=True):
        classes.update({k: round(n * weight / summary.train) for k, n in summary.classes.items()})
    return Summary(
        max([round(weights.sum()), *classes.values()]),
        sum(summary.held_out for summary in summaries),
        *_pooled([(each.mean, each.std) for each in summaries], weights),
        dict(sorted(classes.items())),
        *_pooled([(each.target_mean, each.target_std) for each in summaries], weights),
        _stillest(summaries),
    )


def profile_of(whole: Summary) -> Profile:
    classes = merged_classes(whole.classes)
    return Profile(
        *_normalisation(whole.mean, whole.std),
        tuple(classes),
        tuple(classes.values()),
        *_normalisation(whole.target_mean, whole.target_std),
        whole.stillest,
    )


def with_classes(profile: Profile, classes: Sequence[str]) -> Profile:
    """With these in place of its own. One that it lacks counts as a single window."""
    places = class_numbers(classes, profile.classes)
    counts = tuple(profile.class_counts[at] if at >= 0 else 1 for at in places)
    return replace(profile, classes=tuple(classes), class_counts=counts)


def _normalisation(
    means: tuple[float, ...], stds: tuple[float, ...]
) -> tuple[tuple[float, ...], tuple[float, ...]]:
    mean, scale = np.array(means), np.array(stds)
    scale = np.where(is_constant(mean, scale), np.maximum(1e-3 * np.abs(mean), 1), scale)
    return tuple(mean.astype(np.float32).tolist()), tuple(scale.astype(np.float32).tolist())


def _stillest(summaries: Sequence[Summary]) -> tuple[int, ...]:
    """Not the stillest device's, whose sensor may be stuck already."""
    runs = np.array([each.stillest for each in summaries if each.stillest], float)
    if not runs.size:
        return ()
    usual = np.sort(np.where(runs > 0, runs, np.inf), 0)[3 * (len(runs) - 1) // 4]
    return tuple(np.where(np.isinf(usual), 0, usual).astype(int).tolist())


def _pooled(
    moments: Sequence[tuple[tuple[float, ...], tuple[float, ...]]], weights: np.ndarray
) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Each channel's mean and standard deviation, without the devices whose values are absurd."""
    means, stds = (np.array(part, float) for part in zip(*moments, strict=True))
    # The centre is a real device's mean; between two devices, the one nearer zero.
    middle = np.sort(means, 0)[[(len(means) - 1) // 2, len(means) // 2]]
    centre = np.where(np.abs(middle[0]) <= np.abs(middle[1]), *middle)
    distances = np.hypot(means - centre, stds)
    usual = np.quantile(distances, 0.5 if len(means) < 5 else 0.75, axis=0, method="lower")
    usual = np.where(usual > 0, usual, np.maximum(np.abs(centre), 1))
    sane = weights[:, None] * (distances <= _ABSURD * usual)
    mean = np.average(means, 0, sane) if means.size else centre
    scale = np.sqrt(np.average(stds**2 + (means - mean) ** 2, 0, sane)) if means.size else centre
    return tuple(mean.tolist()), tuple(scale.tolist())


class ChannelSummary(msgspec.Struct, frozen=True):
    """One channel's statistics over the devices that answered."""

    rows: int
    mean: float
    std: float
    quantiles: dict[str, float]
    edges: list[float]
    counts: list[int]
    """Rows from each edge up to the next."""
    below: int
    above: int
