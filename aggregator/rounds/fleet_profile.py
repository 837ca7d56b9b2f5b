"""Combines the devices' summaries into the fleet's profile."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from aggregator.rounds.merge import credible
from covey.errors import CoveyError
from covey.job import Job
from covey.profile import Profile, Summary, is_constant

MAX_CLASSES = 1000
_ABSURD = 50  # How many times the usual spread a device's values may lie from the rest.


def targets_of(job: Job) -> int:
    """How many numeric targets a summary describes."""
    forecasts = 1 if job.data.target else len(job.data.channels)
    return {"regress": 1, "forecast": forecasts}.get(job.model.task, 0)


def fault_in(summary: Summary, job: Job) -> str:
    """Why a summary can't be used, if it can't."""
    task, channels, targets = job.model.task, len(job.data.channels), targets_of(job)
    sizes = [len(summary.mean), len(summary.std), len(summary.target_mean), len(summary.target_std)]
    numbers = np.array([*summary.mean, *summary.std, *summary.target_mean, *summary.target_std])
    if sizes != [channels, channels, targets, targets] or not (np.abs(numbers) < 1e30).all():
        return "its channel statistics are misshapen or out of range. Check its logs."
    if len(summary.stillest) not in (0, channels) or not all(
        0 <= rows < 2**31 for rows in summary.stillest
    ):
        return "its channel statistics are misshapen or out of range. Check its logs."
    counts = summary.classes.values()
    if len(counts) > MAX_CLASSES or bool(counts) != (task == "classify"):
        return f"it reports {len(counts):,} classes. Check its label column."
    if summary.train < 1 or any(not 0 <= count <= summary.train for count in counts):
        return "its window counts make no sense. Check its logs."
    return ""


def pool(summaries: Sequence[Summary], heads: Sequence[int] | int = 1) -> Summary:
    """As if one device had all their data. `heads` is how many devices each one is of."""
    weights = credible([summary.train for summary in summaries], heads)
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


def combine(summaries: Sequence[Summary], job: Job, heads: Sequence[int] | int = 1) -> Profile:
    return profile_of(pool(summaries, heads), job)


def profile_of(whole: Summary, job: Job) -> Profile:
    if job.model.task == "classify" and not 2 <= len(whole.classes) <= MAX_CLASSES:
        raise CoveyError(
            f"the devices have {len(whole.classes)} class(es) between them; classifying needs 2 "
            f"to {MAX_CLASSES}",
            f'Check that "{job.data.target}" is the label column, or wait for more data.',
        )
    return Profile(
        *_normalisation(whole.mean, whole.std),
        tuple(whole.classes),
        tuple(whole.classes.values()),
        *_normalisation(whole.target_mean, whole.target_std),
        whole.stillest,
    )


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
