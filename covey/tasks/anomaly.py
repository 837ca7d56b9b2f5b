"""Anomaly detection: the model restores normal windows, and a large error is an alarm.

The threshold comes from the devices' sketches of their held-out windows' scores.
"""

import json
import math
import statistics
from collections.abc import Iterator, Sequence

import numpy as np

from covey import alarms
from covey.data import Windows
from covey.data.rows import ExampleSpec
from covey.errors import CoveyError
from covey.graph import losses, ops
from covey.graph.objective import Objective, fitted
from covey.graph.tensor import BATCH, scope
from covey.job import Job
from covey.job.data import Data
from covey.job.tasks import Anomaly
from covey.job.traits import Conflict, Trait
from covey.predictor import CLEAR, RUNNING, THRESHOLD, Predictor, outputs_for
from covey.profile import Profile, credible
from covey.sketch import Sketch, merged, sketch_of, threshold_for, upper_edge
from covey.sources import source_of
from covey.tasks.reconstruction import Reconstruction
from covey.tasks.task import (
    HIGHER,
    LOWER,
    Array,
    Examples,
    Metrics,
    ModelParts,
    Prediction,
    ScoredSet,
    Task,
)
from covey.wire.answers import DeviceScore

BY_CHANNEL = "channel_scores"
_ABSURD = 100  # Scores are squared errors, so this is ten times the usual device's worst.


class DetectAnomalies(Reconstruction):
    """Labels only score it. It learns from the windows that are not marked."""

    section = "anomaly"
    architecture = "autoencoder"
    has_threshold, least_debounce = True, 3
    lead = -0.05  # A steady machine's noise can't be restored, and its faults still show.
    ranking = {"f1": HIGHER, "auroc": HIGHER, "mean_score": LOWER}

    def __init__(self, job: Job | None = None) -> None:
        self._job = job

    def configured(self, job: Job) -> Task:
        return DetectAnomalies(job)

    @property
    def job(self) -> Job:
        assert self._job is not None
        return self._job

    @property
    def debounce(self) -> int:
        return alarms.debounce_of(self.job.data, self.job.events, self.least_debounce)

    def conflicts(self, job: Job) -> Iterator[Conflict]:
        yield (
            job.data.held_out == 0,
            "data.held_out is 0, so there are no windows to set the anomaly threshold on",
            "Hold some data out.",
        )
        yield (
            job.anomaly.false_alarms_per_day
            and job.anomaly.false_alarm_rate != Anomaly().false_alarm_rate,
            "anomaly.false_alarms_per_day and false_alarm_rate would each set the threshold",
            "Remove one of them.",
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
        job, source, units = model.job, source_of(model.job.data), model.units
        x = source.restorable(model.normalised)
        count = x.size // BATCH
        y = ops.reshape(
            fitted(job, model.network(x, count), "reading in the window", count), x.shape
        )
        with scope("output"):
            error = y - x
            outputs = {"score": ops.reduce("ReduceMean", error * error, [1, 2], keep=False)}
            if Trait.ROWS in source.gives:
                outputs["reconstruction"] = y * units.scale + units.mean
                outputs[BY_CHANNEL] = ops.reduce("ReduceMean", error * error, [1], keep=False)
        with scope("loss"):
            loss = losses.error_loss(job.model.loss or "mse", error)
        return Objective([model.windows], outputs, loss)

    def sketched(self, model: Predictor, examples: Examples) -> Array:
        """Each window's score; or for events, the least of those that would have to be over."""
        windows, indices = examples.windows, examples.indices
        if not alarms.counts_events(self.job):
            return outputs_for(model, windows, indices).reshape(-1)
        normal = self.examples(windows, model.profile).indices
        places = normal.searchsorted(indices)[:, None] + np.arange(self.debounce)
        runs = normal[np.minimum(places, len(normal) - 1)]
        needed = np.unique(runs)
        return np.asarray(
            outputs_for(model, windows, needed).reshape(-1)[needed.searchsorted(runs)].min(1)
        )

    def release_metadata(self, scores: Sequence[DeviceScore], job: Job) -> dict[str, str]:
        """The fleet's threshold. No one device can raise it out of reach."""
        sketches = [each.scores.sketch or {} for each in scores]
        if not any(sketches):
            return {}
        limit = _limit(sketches, alarms.false_alarm_rate(job))
        claimed = [sum(sketch.values()) for sketch in sketches]
        counts = credible(claimed, [each.device_count for each in scores])

        def capped(sketch: Sketch, count: float) -> Sketch:
            share = count / max(1, sum(sketch.values()))
            return {k: math.ceil(n * share) for k, n in sketch.items() if upper_edge(k) <= limit}

        fleet = merged(map(capped, sketches, counts.tolist()))
        return _levels(fleet, job)

    def release_warning(self, scores: Sequence[DeviceScore], job: Job) -> str:
        """The sketches may be too unlike, or hold too few scores, to back the rate."""
        sketches = [each.scores.sketch or {} for each in scores]
        count, rate = sum(sum(each.values()) for each in sketches), alarms.false_alarm_rate(job)
        separate = count / job.data.overlap
        if job.anomaly.false_alarms_per_day and not alarms.counts_events(job):
            return (
                "anomaly.false_alarms_per_day needs windows at a known pace, so the threshold is "
                "from anomaly.false_alarm_rate. For a table, set data.sampling_period."
            )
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
        key = "false_alarms_per_day" if alarms.counts_events(job) else "false_alarm_rate"
        stated = f"anomaly.{key} = {getattr(job.anomaly, key):g}"
        return (
            f"{stated} needs {round(1 / rate):,} separate held-out "
            f"windows, and there are {separate:,.0f}: the threshold is extrapolated. Collect more "
            "data, or raise data.held_out."
        )

    def calibrates_on_device(self, job: Job) -> bool:
        return job.anomaly.scope == "device"

    def has_device_units(self, job: Job) -> bool:
        return self.calibrates_on_device(job) and not job.data.size  # A trunk has units of its own.

    def device_metadata(
        self, model: Predictor, held_out: Examples, seen: Examples
    ) -> dict[str, str]:
        scores = self.sketched(model, held_out)
        if alarms.counts_events(self.job):  # So rare a thing needs all the evidence that there is.
            own = self.sketched(model, seen)
            flattery = np.median(scores) / max(float(np.median(own)), 1e-30)
            scores = np.r_[scores, own * max(1, flattery)]
        levels = _levels(sketch_of(scores), self.job)
        if self.has_device_units(self.job):
            sizes = np.median(outputs_for(alarms.sizes_of, seen.windows, seen.indices), 0)
            levels[RUNNING] = json.dumps([float(f"{each:.3g}") for each in sizes])
        return levels

    def metrics(self, test: ScoredSet, outputs: Array) -> Metrics:
        scores = np.nan_to_num(outputs.reshape(-1).astype(np.float64), nan=np.inf)
        levels = [math.nan if m.threshold is None else m.threshold for m, _ in test.pairs]
        if np.isnan(levels).any():
            return {"mean_score": float(scores.mean())}
        thresholds = np.repeat(levels, [len(part) for _, part in test.pairs])
        off = test.each(lambda model, x: alarms.is_off(x, test.data, model, self.job.events))
        over, flags = (scores > thresholds) & ~off, test.targets[:, 0]
        known, events = np.isfinite(flags), self._event_metrics(test, np.where(off, 0, scores))
        if not known.any():
            return {"alarm_rate": float(over.mean()), "mean_score": float(scores.mean())} | events
        said, truth = over[known], flags[known] != 0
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
        } | events

    def _event_metrics(self, test: ScoredSet, scores: Array) -> Metrics:
        data, counts, first = test.data, alarms.EventCounts(), 0
        flags, lag = np.nan_to_num(test.targets[:, 0]) != 0, self.debounce + math.ceil(data.overlap)
        for model, part in test.pairs:
            # As on a device, an event goes on across a pause in the log, which loses a few windows.
            breaks = np.flatnonzero(np.diff(part.starts) > 4 * (data.window + data.step)) + 1
            for run in np.split(first + np.arange(len(part)), breaks):
                over, clear = scores[run] > model.threshold, scores[run] <= model.clear
                counts.add(over, clear, flags[run], self.debounce, lag - 2)
            first += len(part)
        metrics: Metrics = {"false_alarms": counts.false}
        if seconds := data.step_seconds:
            metrics["false_alarms_per_day"] = _share(
                counts.false * alarms.DAY, counts.normal * seconds
            )
        if counts.faults:
            metrics |= {"faults": counts.faults, "faults_found": len(counts.delays)}
        if counts.delays and seconds:
            metrics["delay_seconds"] = statistics.median(counts.delays) * seconds
        return metrics

    def describe(self, model: Predictor, data: Data, windows: Array) -> list[Prediction]:
        outputs = model.named_outputs(windows)
        found = self.predictions(model, data, next(iter(outputs.values())))
        offs = alarms.is_off(windows, data, model, self.job.events)
        for at, (fields, off) in enumerate(zip(found, offs.tolist(), strict=True)):
            if model.threshold is not None:
                fields["anomaly"] = alarm = bool(fields["anomaly"] and not off)
                fields["prediction"] = "anomaly" if alarm else "off" if off else "normal"
                if alarm and BY_CHANNEL in outputs and len(data.channels) > 1:
                    fields["shares"] = shares_of(outputs[BY_CHANNEL][at], data.channels)
        return found

    def caveats(self, data: Data, metrics: Metrics) -> list[str]:
        if (data.target or data.labels) and metrics and math.isnan(metrics.get("f1", math.nan)):
            return [
                "there is no F1, as no scored window is labelled an anomaly, so every alarm counts "
                f'as false. Check that the logs have "{data.target or data.labels}": 0 is normal, '
                "1 is not"
            ]
        return []


def shares_of(parts: Array, channels: Sequence[str]) -> dict[str, float]:
    """The largest first, down to a hundredth."""
    parts = np.nan_to_num(parts.astype(np.float64), nan=1e38).clip(0, 1e38)
    shares = (parts / max(parts.sum(), 1e-300)).round(2)
    return {
        channels[at]: float(shares[at]) for at in np.argsort(-shares, kind="stable") if shares[at]
    }


def _levels(sketch: Sketch, job: Job) -> dict[str, str]:
    """An event ends halfway from the threshold to the usual score."""
    threshold = alarms.threshold_of(sketch, job)
    clear = min(threshold, (threshold + threshold_for(sketch, 0.5)) / 2)
    return {THRESHOLD: f"{threshold:.6g}", CLEAR: f"{clear:.6g}"}


def _limit(sketches: Sequence[Sketch], rate: float) -> float:
    return _ABSURD * statistics.median_low(threshold_for(each, rate) for each in sketches if each)


def _share(part: float, whole: float) -> float:
    return float(part / whole) if whole else math.nan


def _auroc(scores: np.ndarray, truth: np.ndarray) -> float:
    """The chance that an anomaly outscores a normal window; a tie counts half."""
    normal = np.sort(scores[~truth])
    below = np.searchsorted(normal, scores[truth]) + np.searchsorted(normal, scores[truth], "right")
    return _share(below.sum() / 2, len(normal) * truth.sum())
