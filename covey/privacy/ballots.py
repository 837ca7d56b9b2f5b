"""A device's scores as numbers that add up, and its vote: all that a noisy gate takes from it."""

import numpy as np

from covey.job import Job
from covey.privacy.octaves import OCTAVES, spread_over
from covey.profile import Profile
from covey.scoring import SCORING, f1_by_class
from covey.sketch import bucket_of, overlap_of, threshold_for
from covey.wire.answers import Scores, Tally
from covey.wire.tasks import Score

# A masked sketch is dense, so it keeps every fourth edge (4.4% apart), from 2⁻²⁰ to 2²⁰.
_EDGES = np.arange(bucket_of(2.0**-20), bucket_of(2.0**20) + 1, 4)


class SummedScores(Scores, frozen=True):
    votes: tuple[float, ...] = ()


def _merit(scores: Scores, tally: Tally, rule: str) -> tuple[float, float]:
    if rule == "macro_f1":
        return float(np.nanmean(f1_by_class(scores.windows, tally.hits, tally.said))), -tally.loss
    return sum(tally.hits) if rule == "accuracy" else 0, -tally.loss


def votes_of(scores: Scores, job: Job) -> np.ndarray:
    """For (1) or against (-1). For anomalies, then the octave of the device's own threshold."""
    if isinstance(scores, SummedScores):
        return np.array(scores.votes)
    new, old, rule = scores.candidate, scores.rival, job.release.rule
    if old is None:
        better = new.loss < (1 - SCORING[job.model.task].lead) * scores.baseline
    else:
        better = _merit(scores, new, rule) > _merit(scores, old, rule)
    vote = np.array([1.0 if better else -1.0])
    if job.model.task != "anomaly":
        return vote
    if not scores.sketch:
        return np.r_[vote, np.zeros(OCTAVES)]
    own = threshold_for(scores.sketch, job.anomaly.false_alarm_rate, overlap_of(job.data))
    return np.r_[vote, spread_over(np.array([own]))[0]]


def _parts(job: Job, profile: Profile) -> list[int]:
    classes, anomaly = len(profile.classes), job.model.task == "anomaly"
    votes = (1 + OCTAVES * anomaly) * bool(job.privacy.epsilon)
    sketch = len(_EDGES) * (anomaly and not job.privacy.epsilon)
    return [max(classes, 1), 3, 1 + 2 * classes, 1 + 2 * classes, sketch, votes]


def size_of(job: Job, profile: Profile) -> int:
    return sum(_parts(job, profile))


def to_numbers(scores: Scores, job: Job, profile: Profile) -> np.ndarray:
    *_, buckets, votes = _parts(job, profile)
    sketch = np.zeros(buckets)
    for bucket, count in (scores.sketch or {}).items() if buckets else ():
        sketch[min(int(np.searchsorted(_EDGES, bucket)), buckets - 1)] += count
    new, old = scores.candidate, scores.rival or scores.candidate
    tallies = [new.loss, *new.hits, *new.said, old.loss, *old.hits, *old.said]
    head = [*scores.windows, scores.baseline, *(scores.fit or (0, 0))]
    return np.r_[head, tallies, sketch, votes_of(scores, job) if votes else []]


def from_numbers(numbers: np.ndarray, task: Score, job: Job, profile: Profile) -> SummedScores:
    windows, losses, new, old, sketch, votes = np.split(
        numbers, np.cumsum(_parts(job, profile))[:-1]
    )

    def counts(part: np.ndarray) -> tuple[int, ...]:
        return tuple(round(each) for each in part.tolist())

    def tally(part: np.ndarray) -> Tally:
        return Tally(float(part[0]), *map(counts, np.split(part[1:], 2)))

    baseline, *fit = losses.tolist()
    return SummedScores(
        task.task,
        counts(windows),
        baseline,
        tally(new),
        tally(old) if task.rival else None,
        sketch={int(edge): n for edge, n in zip(_EDGES, counts(sketch), strict=False) if n},
        fit=(fit[0], fit[1]),
        votes=tuple(votes.tolist()),
    )
