"""Anomaly detection: the model restores normal windows, and a large error is an alarm.

The threshold comes from the devices' sketches of their held-out windows' scores.
"""

import math
import statistics
from collections.abc import Iterator, Sequence

import numpy as np

from covey.data import Windows
from covey.data.rows import ExampleSpec
from covey.errors import CoveyError
from covey.graph import losses, ops
from covey.graph.objective import Objective, fitted
from covey.graph.tensor import BATCH, scope
from covey.job import Job
from covey.job.data import Data
from covey.job.traits import Conflict
from covey.predictor import THRESHOLD
from covey.profile import Profile, credible
from covey.sketch import Sketch, merged, threshold_for, upper_edge
from covey.tasks.reconstruction import Reconstruction
from covey.tasks.task import HIGHER, LOWER, Array, Examples, Metrics, ModelParts, ScoredSet
from covey.wire.answers import DeviceScore

_ABSURD = 100  # Scores are squared errors, so this is ten times the usual device's worst.


class DetectAnomalies(Reconstruction):
    """Labels only score it. It learns from the windows that are not marked."""

    section = "anomaly"
    architecture = "autoencoder"
    has_threshold = True
    ranking = {"f1": HIGHER, "auroc": HIGHER, "mean_score": LOWER}

    def conflicts(self, job: Job) -> Iterator[Conflict]:
        yield (
            job.data.held_out == 0,
            "data.held_out is 0, so there are no windows to set the anomaly threshold on",
            "Hold some data out.",
        )

    def example_spec(self, data: Data) -> ExampleSpec:
        return ExampleSpec(data, "flag")

    def examples(self, windows: Windows, profile: Profile) -> Examples:
        """The windows that hold no row known to be an anomaly."""
        if windows.targets is None:
            return super().examples(windows, profile)
        marked = np.nan_to_num(windows.targets[:, 0]) != 0
        known = np.r_[windows.starts[marked] + windows.window - 1, np.inf]
        following = known[np.searchsorted(known, windows.starts)]
        normal = np.flatnonzero(following >= windows.starts + windows.window)
        if not len(normal):
            raise CoveyError(
                "its windows are all labelled as anomalies",
                "Label normal rows 0 or leave them empty, or collect some normal data.",
            )
        return Examples(windows, normal, None)

    def objective(self, model: ModelParts) -> Objective:
        job, x, units = model.job, model.normalised, model.units
        count = x.size // BATCH
        y = ops.reshape(
            fitted(job, model.network(x, count), "reading in the window", count), x.shape
        )
        with scope("output"):
            error = y - x
            score = ops.reduce("ReduceMean", error * error, [1, 2], keep=False)
            outputs = {"score": score, "reconstruction": y * units.scale + units.mean}
        with scope("loss"):
            loss = losses.error_loss(job.model.loss or "mse", error)
        return Objective([model.windows], outputs, loss)

    def release_metadata(self, scores: Sequence[DeviceScore], job: Job) -> dict[str, str]:
        """The fleet's threshold. No one device can raise it out of reach."""
        sketches = [each.scores.sketch or {} for each in scores]
        if not any(sketches):
            return {}
        rate = job.anomaly.false_alarm_rate
        limit = _limit(sketches, rate)
        claimed = [sum(sketch.values()) for sketch in sketches]
        counts = credible(claimed, [each.device_count for each in scores])

        def capped(sketch: Sketch, count: float) -> Sketch:
            share = count / max(1, sum(sketch.values()))
            return {k: math.ceil(n * share) for k, n in sketch.items() if upper_edge(k) <= limit}

        fleet = merged(map(capped, sketches, counts.tolist()))
        return {THRESHOLD: f"{threshold_for(fleet, rate, job.data.overlap):.6g}"}

    def release_warning(self, scores: Sequence[DeviceScore], job: Job) -> str:
        """The sketches may be too unlike, or hold too few scores, to back the rate."""
        sketches = [each.scores.sketch or {} for each in scores]
        count, rate = sum(sum(each.values()) for each in sketches), job.anomaly.false_alarm_rate
        separate = count / job.data.overlap
        if not count or self.calibrates_on_device(job):
            return ""
        limit = _limit(sketches, rate)
        if apart := sum(threshold_for(each, rate) > limit for each in sketches if each):
            return (
                f"{apart} of {len(sketches)} devices score over {_ABSURD} times the usual, and "
                "were left out of the threshold, so they will alarm. Check them, or set "
                'anomaly.scope = "device".'
            )
        if rate * (separate + 1) >= 1:
            return ""
        return (
            f"anomaly.false_alarm_rate = {rate:g} needs {round(1 / rate):,} separate held-out "
            f"windows, and there are {separate:,.0f}: the threshold is extrapolated. Collect more "
            "data, or raise data.held_out."
        )

    def calibrates_on_device(self, job: Job) -> bool:
        return job.anomaly.scope == "device"

    def metrics(self, test: ScoredSet, outputs: Array) -> Metrics:
        scores = np.nan_to_num(outputs.reshape(-1).astype(np.float64), nan=np.inf)
        levels = [math.nan if m.threshold is None else m.threshold for m, _ in test.pairs]
        if np.isnan(levels).any():
            return {"mean_score": float(scores.mean())}
        thresholds = np.repeat(levels, [len(part) for _, part in test.pairs])
        alarms, flags = scores > thresholds, test.targets[:, 0]
        known = np.isfinite(flags)
        if not known.any():
            return {"alarm_rate": float(alarms.mean()), "mean_score": float(scores.mean())}
        said, truth = alarms[known], flags[known] != 0
        hits, faults = (said & truth).sum(), truth.sum()
        rate = _share(said.sum() - hits, len(truth) - faults)
        raised = said.sum() + (rate * test.unscored_normal if test.unscored_normal else 0)
        return {
            "f1": _share(2 * hits, raised + faults) if faults else math.nan,
            "false_alarm_rate": rate,
            "precision": _share(hits, raised),
            "recall": _share(hits, faults),
            "auroc": _auroc((scores / thresholds)[known], truth),
            "always_alarm_f1": _share(2 * faults, len(truth) + test.unscored_normal + faults),
        }

    def caveats(self, data: Data, metrics: Metrics) -> list[str]:
        if (data.target or data.labels) and metrics and math.isnan(metrics.get("f1", math.nan)):
            return [
                "there is no F1, as no scored window is labelled an anomaly: 0 is normal, 1 is not"
            ]
        return []


def _limit(sketches: Sequence[Sketch], rate: float) -> float:
    return _ABSURD * statistics.median_low(threshold_for(each, rate) for each in sketches if each)


def _share(part: float, whole: float) -> float:
    return float(part / whole) if whole else math.nan


def _auroc(scores: np.ndarray, truth: np.ndarray) -> float:
    """The chance that an anomaly outscores a normal window; a tie counts half."""
    normal = np.sort(scores[~truth])
    below = np.searchsorted(normal, scores[truth]) + np.searchsorted(normal, scores[truth], "right")
    return _share(below.sum() / 2, len(normal) * truth.sum())
