"""Scores an exported model on labelled windows, in the units that people quote.

Each task's figures come with those of a model that has learned nothing, where there is one.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from covey.data import Windows
from covey.errors import InputError
from covey.job import Job
from covey.logs.limits import MAX_CLASSES
from covey.predictor import Predictor, outputs_for
from covey.scoring import SCORING, f1_by_class, fleet_labels

Metrics = dict[str, float]


@dataclass(frozen=True)
class _Run:
    """Some devices' windows, each with the model that scores them."""

    job: Job
    pairs: Sequence[tuple[Predictor, Windows]]
    unscored_normal: int

    def each(self, function: Callable[[Predictor, np.ndarray], np.ndarray]) -> np.ndarray:
        return np.concatenate(
            [
                outputs_for(partial(function, model), part, np.arange(len(part)))
                for model, part in self.pairs
            ]
        )

    @property
    def targets(self) -> np.ndarray:
        """NaN where a window has none."""
        return np.concatenate(
            [
                np.full((len(p), 1), np.nan) if p.targets is None else p.targets
                for _, p in self.pairs
            ]
        )


def evaluate(model: Predictor, job: Job, *parts: Windows) -> Metrics:
    return evaluate_each(job, [(model, part) for part in parts])


def evaluate_each(
    job: Job, pairs: Sequence[tuple[Predictor, Windows]], unscored_normal: int = 0
) -> Metrics:
    """`unscored_normal` more windows are taken to give false alarms at the scored ones' rate."""
    run = _Run(job, [(model, part) for model, part in pairs if len(part)], unscored_normal)
    if not run.pairs:
        raise InputError("there are no windows to score", "Give it longer logs.")
    outputs = run.each(Predictor.__call__)
    return {**_METRICS[job.model.task](run, outputs), "windows": len(outputs)}


def caveats(job: Job, metrics: Metrics) -> list[str]:
    """What a reader of the figures could miss."""
    if metrics.get("skill", 1) <= 0:
        rival = "persistence" if "persistence_rmse" in metrics else "the fleet's mean"
        return [f"the model does not beat {rival}"]
    labelled = job.model.task == "anomaly" and (job.data.target or job.data.labels)
    if labelled and metrics and math.isnan(metrics.get("f1", math.nan)):
        return ["there is no F1, as no scored window is labelled an anomaly: 0 is normal, 1 is not"]
    return []


def _classify(run: _Run, outputs: np.ndarray) -> Metrics:
    # A class that the model never saw is still a class, and each of its windows is a miss.
    parts = [part for _, part in run.pairs]
    present = [name for part in parts for name in part.classes]
    classes = list(dict.fromkeys([*run.pairs[0][0].classes, *present]))
    truth = np.concatenate(
        [fleet_labels(p.targets, p.classes, classes) for p in parts if p.targets is not None]
    )
    said = outputs.argmax(1)
    labels = truth, truth[truth == said], said
    counts = [np.bincount(each, minlength=len(classes)).tolist() for each in labels]
    return {
        "accuracy": float((truth == said).mean()),
        "macro_f1": float(np.nanmean(f1_by_class(*counts))),
    }


def _errors(errors: np.ndarray, prefix: str = "") -> Metrics:
    return {
        f"{prefix}rmse": float(np.sqrt((errors**2).mean())),
        f"{prefix}mae": float(np.abs(errors).mean()),
    }


def _against_baseline(run: _Run, outputs: np.ndarray) -> Metrics:
    data, scoring, truth = run.job.data, SCORING[run.job.model.task], run.targets.astype(np.float64)
    profile = run.pairs[0][0].profile
    ours = outputs - truth
    theirs = run.each(lambda _, windows: scoring.baseline(windows, data, profile)) - truth
    repeats = run.job.model.task == "forecast" and data.can_persist
    # Channel by channel, or the one with the largest unit would be all that counts.
    spreads = np.sqrt([(ours**2).mean(0), (theirs**2).mean(0)])
    ratios = np.divide(*spreads[:, spreads[1] > 0])
    skill = float(1 - ratios.mean()) if len(ratios) else math.nan
    return (
        _errors(ours) | _errors(theirs, "persistence_" if repeats else "mean_") | {"skill": skill}
    )


def _anomaly(run: _Run, outputs: np.ndarray) -> Metrics:
    scores = np.nan_to_num(outputs.reshape(-1).astype(np.float64), nan=np.inf)
    levels = [math.nan if model.threshold is None else model.threshold for model, _ in run.pairs]
    if np.isnan(levels).any():
        return {"mean_score": float(scores.mean())}
    thresholds = np.repeat(levels, [len(part) for _, part in run.pairs])
    alarms, flags = scores > thresholds, run.targets[:, 0]
    known = np.isfinite(flags)
    if not known.any():
        return {"alarm_rate": float(alarms.mean()), "mean_score": float(scores.mean())}
    said, truth = alarms[known], flags[known] != 0
    hits, faults = (said & truth).sum(), truth.sum()
    rate = _share(said.sum() - hits, len(truth) - faults)
    raised = said.sum() + (rate * run.unscored_normal if run.unscored_normal else 0)
    return {
        "f1": _share(2 * hits, raised + faults) if faults else math.nan,
        "false_alarm_rate": rate,
        "precision": _share(hits, raised),
        "recall": _share(hits, faults),
        "auroc": _auroc((scores / thresholds)[known], truth),
        "always_alarm_f1": _share(2 * faults, len(truth) + run.unscored_normal + faults),
    }


def _share(part: float, whole: float) -> float:
    return float(part / whole) if whole else math.nan


def _auroc(scores: np.ndarray, truth: np.ndarray) -> float:
    """The chance that an anomaly outscores a normal window; a tie counts half."""
    normal = np.sort(scores[~truth])
    below = np.searchsorted(normal, scores[truth]) + np.searchsorted(normal, scores[truth], "right")
    return _share(below.sum() / 2, len(normal) * truth.sum())


def _cluster(run: _Run, nearness: np.ndarray) -> Metrics:
    said, tags = nearness.argmax(1), run.targets[:, 0]
    metrics = {"inertia": -float(nearness.max(1).mean(dtype=float)), "clusters": len(set(said))}
    known = np.isfinite(tags)
    labels, truth = np.unique(tags[known], return_inverse=True)
    if not 1 < len(labels) <= MAX_CLASSES:
        return metrics
    shares = np.zeros((nearness.shape[1], len(labels)))
    np.add.at(shares, (said[known], truth), 1 / len(truth))
    apart = _entropy(shares.sum(0)) + _entropy(shares.sum(1))
    return metrics | {"purity": float(shares.max(1).sum()), "nmi": 2 - 2 * _entropy(shares) / apart}


def _entropy(shares: np.ndarray) -> float:
    return -float((shares[shares > 0] * np.log(shares[shares > 0])).sum())


def _pretrain(run: _Run, scores: np.ndarray) -> Metrics:
    baseline, profile = SCORING["pretrain"].baseline, run.pairs[0][0].profile
    flat = run.each(lambda _, windows: baseline(windows, run.job.data, profile))
    return {"masked_mse": float(scores.mean(dtype=float)), "mean_mse": float(flat.mean())}


_METRICS: dict[str, Callable[[_Run, np.ndarray], Metrics]] = {
    "classify": _classify,
    "regress": _against_baseline,
    "forecast": _against_baseline,
    "anomaly": _anomaly,
    "cluster": _cluster,
    "pretrain": _pretrain,
}
