"""Judges a candidate from the devices' scores. Each rule returns its objection, or nothing."""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from aggregator.context import Context
from aggregator.devices.poll import Poll
from aggregator.privacy.masked_poll import MaskedPoll
from aggregator.rounds.merge import credible
from covey.job import Job
from covey.privacy.ballots import from_numbers
from covey.profile import Profile
from covey.scoring import MAX_LOSS, SCORING, Scoring, f1_by_class
from covey.wire.answers import Scores, Tally
from covey.wire.tasks import Score

_LUCK = 2.5
_LONGEST_LEAD = 0.4


class Ballot(NamedTuple):
    tags: dict[str, str]
    scores: Scores
    heads: int = 1
    """How many devices they are from: more than one if from a gateway."""


@dataclass(frozen=True)
class Standing:
    """One model over some devices' held-out windows."""

    windows: np.ndarray
    loss: float
    baseline: float
    hits: np.ndarray
    said: np.ndarray

    @property
    def f1(self) -> np.ndarray:
        return f1_by_class(self.windows.tolist(), self.hits.tolist(), self.said.tolist())

    def metrics(self) -> dict[str, float]:
        count = float(self.windows.sum())
        metrics = {"loss": self.loss / count, "baseline_loss": self.baseline / count}
        if len(self.hits):
            metrics["accuracy"] = float(self.hits.sum() / count)
            metrics["macro_f1"] = float(np.nanmean(self.f1))
        return metrics | {"windows": round(count)}


def ballots_of(context: Context, poll: Poll) -> list[Ballot]:
    """Under masks there is one, the sum, and so no cohort is judged by itself."""
    if not isinstance(poll, MaskedPoll):
        return [Ballot(d.tags, s, d.heads) for d, s in poll.answers() if isinstance(s, Scores)]
    assert isinstance(poll.subject, Score) and context.kit is not None
    if poll.total is None:
        return []
    scores = from_numbers(poll.total.numbers, poll.subject, context.job, context.kit.profile)
    counts = poll.total.numbers[: len(poll.total.numbers) - len(scores.votes)]
    spoiled = counts.min() < 0 or np.abs(scores.votes).max(initial=0) > poll.useful + 1e-3
    if spoiled or fault_in(scores, poll.subject, context.kit.profile):
        poll.failure = "the masked scores do not add up, so some device is faulty"
        return []
    return [Ballot({}, scores)]


def fault_in(scores: Scores, task: Score, profile: Profile) -> str:
    classes, count = len(profile.classes), sum(scores.windows)
    tallies = [scores.candidate, *([scores.rival] if scores.rival else [])]
    most = (2.001 if classes else MAX_LOSS) * count  # A Brier score is at most 2.
    sound = (
        count > 0
        and len(scores.windows) == max(classes, 1)
        and (scores.rival is not None) == bool(task.rival)
        and (not scores.sketch or sum(scores.sketch.values()) == count)
        and all(0 <= each < math.inf for each in scores.fit or ())
        and 0 <= scores.baseline <= most
        and all(
            0 <= each.loss <= most
            and len(each.hits) == len(each.said) == classes
            and all(
                hits <= min(rest)
                for hits, *rest in zip(each.hits, scores.windows, each.said, strict=False)
            )
            and sum(each.said) == (count if classes else 0)
            for each in tallies
        )
    )
    return "" if sound else "its scores do not add up"


def standing(ballots: Sequence[Ballot], *, rival: bool = False) -> Standing:
    scores = [each.scores for each in ballots]
    counts = [sum(each.windows) for each in scores]
    weights = credible(counts, [each.heads for each in ballots]) / counts
    tallies: list[Tally] = [(each.rival if rival else None) or each.candidate for each in scores]
    return Standing(
        weights @ np.array([each.windows for each in scores], float),
        float(weights @ [each.loss for each in tallies]),
        float(weights @ [each.baseline for each in scores]),
        weights @ np.array([each.hits for each in tallies], float),
        weights @ np.array([each.said for each in tallies], float),
    )


def judge(ballots: Sequence[Ballot], job: Job, profile: Profile) -> str:
    new = standing(ballots)
    if ballots[0].scores.rival is None:
        return _against_baseline(ballots, new, SCORING[job.model.task])
    old, rule, margin = standing(ballots, rival=True), job.release.rule, job.release.margin
    ours, theirs = new.metrics()[rule], old.metrics()[rule]
    ahead = ours < theirs if rule == "loss" else (ours, -new.loss) > (theirs, -old.loss)
    if not ahead and ours == theirs:
        return f"its {rule} is {ours:.4g}, no better than the live release's"
    if not ahead:
        return f"its {rule} is {ours:.4g}, and the live release's is {theirs:.4g}"
    for index, name in enumerate(profile.classes):
        after, before = new.f1[index], old.f1[index]
        if _fell(before, after, new.windows[index], margin):
            return f'it harms the class "{name}": F1 {after:.2f} against {before:.2f}'
    cohorts: dict[str, list[Ballot]] = defaultdict(list)
    for ballot in ballots:
        for key, value in ballot.tags.items():
            cohorts[f"{key}={value}"].append(ballot)
    for name, members in sorted(cohorts.items()):
        if worse := harm(members, margin):
            return f"it harms the cohort {name}: {worse}"
    return ""


def _against_baseline(ballots: Sequence[Ballot], new: Standing, scoring: Scoring) -> str:
    """A model of shuffled labels can lean the right way by luck, above all on few windows.

    So a few windows call for a longer lead, and it must also have learned its own labels.
    """
    metrics = new.metrics()
    lead = scoring.lead and max(scoring.lead, min(_LONGEST_LEAD, _LUCK / metrics["windows"] ** 0.5))
    if new.loss >= (1 - lead) * new.baseline:
        return (
            f"it does not clearly beat {scoring.baseline_name}: "
            f"its loss is {metrics['loss']:.4g}, and a first release needs under "
            f"{(1 - lead) * metrics['baseline_loss']:.4g}. It may need more rounds or more data"
        )
    fits = [scores.fit for _, scores, _ in ballots if scores.fit and scores.fit[1] > 0]
    if fits and statistics.median(loss / baseline for loss, baseline in fits) >= 1 - scoring.lead:
        return (
            f"on its own training windows it is no better than {scoring.baseline_name}. "
            "Check the labels"
        )
    return ""


def harm(ballots: Sequence[Ballot], margin: float) -> str:
    """Whether these devices do worse than before, or with no release, than the baseline."""
    new, first = standing(ballots), ballots[0].scores.rival is None
    old = standing(ballots, rival=True)
    after, before, count = new.metrics(), old.metrics(), float(new.windows.sum())
    if len(new.hits) and not first:
        fell = _fell(before["accuracy"], after["accuracy"], count, margin)
        return f"accuracy {after['accuracy']:.2f} against {before['accuracy']:.2f}" if fell else ""
    limit = after["baseline_loss"] if first else before["loss"]
    slack = margin * after["baseline_loss"] + 2 * limit / math.sqrt(count)
    return f"loss {after['loss']:.4g} against {limit:.4g}" if after["loss"] > limit + slack else ""


def _fell(before: float, after: float, count: float, margin: float) -> bool:
    """A drop beyond the margin that is also more than two standard errors, so not just luck."""
    if not count:
        return False
    share = min(1.0, (before + after) / 2)
    return before - after > max(margin, 2 * math.sqrt(2 * share * (1 - share) / count))
