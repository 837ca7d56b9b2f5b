"""What a rehearsal measures beyond its final score: the learning curve, the errors, the bill."""

import functools
import math
import random
from collections.abc import Mapping, Sequence

import numpy as np

from aggregator.jobs.releases import ReleaseStore
from aggregator.monitoring.lineage import render_entry
from aggregator.monitoring.status import Status
from covey.classes import other_classes
from covey.data import Windows
from covey.data.view import thinned
from covey.errors import CoveyError
from covey.evaluation import evaluate
from covey.job import Job
from covey.predictor import Predictor, outputs_for
from covey.state.records import Records
from covey.tasks import task_of
from covey.tasks.classify import fleet_labels
from covey.wire import cost
from simulations.engine.device import SimulatedDevice
from simulations.engine.run import Run
from simulations.fleet.graph import among_neighbours
from simulations.report.records import Bill, Confusion, Curve, Point, Spread, Timeline, headline

SCORED_DEVICES = 500
_TIMELINES, _TIMELINE_POINTS, _RANKED_DEVICES = 4, 400, 50
_CURVE_POINTS = 20
_CURVE_WINDOWS = 1500


def final_model(records: Records, status: Status) -> bytes:
    """The live release, or the last candidate if nothing was released."""
    releases = ReleaseStore(records)
    newest = list(releases.entries.values())[-1]
    return render_entry(records, releases.numbered(status.release) if status.release else newest)


def scored_devices(run: Run) -> list[SimulatedDevice]:
    """The devices that have data, or a sample of them in a large fleet."""
    count = len(run.devices)
    chosen = random.Random(run.job.train.seed).sample(range(count), min(count, SCORED_DEVICES))
    return [run.devices[index] for index in sorted(chosen) if _has_data(run.devices[index])]


def believed(run: Run, devices: list[SimulatedDevice]) -> list[SimulatedDevice]:
    """Without those that the job leaves out, whose labels say nothing of the model."""
    left_out = {each.name for each in run.aggregator.core.run.participants.left_out()}
    return [each for each in devices if each.name not in left_out]


def _has_data(device: SimulatedDevice) -> bool:
    try:
        device.dataset(honest=True).check()
    except CoveyError:
        return False
    return True


class CurveTracker:
    """Scores the fleet's newest weights now and then, on a sample of the windows."""

    def __init__(self, run: Run, test: Windows | None) -> None:
        self._run, self._test = run, test
        # A trunk would have to run on every test image, at each point.
        self.curve = Curve("loss" if run.job.model.backbone else task_of(run.job).curve, [])

    def after_round(self) -> None:
        run, points = self._run, self.curve.points
        rounds, last = run.job.train.rounds, points[-1].round if points else 0
        # Closer together at the start, where the curve is steep.
        marks = [math.floor(_CURVE_POINTS * (each / rounds) ** 0.7) for each in (last, run.round)]
        if run.round > last and (not points or marks[1] > marks[0]):
            spent = run.aggregator.core.fleet.roster.spent.total()
            if math.isfinite(value := self._value()):
                points.append(Point(run.round, run.seconds, spent, value))

    def _value(self) -> float:
        run = self._run
        if self.curve.metric == "loss":
            loss = run.aggregator.core.run.rounds.progress.loss
            return math.nan if loss is None else loss
        parts = [self._test] if self._test else self._held_out()
        if not (total := sum(map(len, parts))):
            return math.nan
        step = -(-total // _CURVE_WINDOWS)
        parts = [each.subset(np.arange(0, len(each), step)) for each in parts]
        return evaluate(Predictor(run.newest_model()), run.job, *parts).get(
            self.curve.metric, math.nan
        )

    def _held_out(self) -> list[Windows]:
        devices = believed(self._run, scored_devices(self._run))
        return [each.dataset(honest=True).held_out for each in devices[:: 1 + len(devices) // 100]]


def confusion_of(pairs: Sequence[tuple[Predictor, Windows]]) -> Confusion | None:
    pairs = [(model, part) for model, part in pairs if len(part) and part.classes]
    if not pairs or not (known := pairs[0][0].classes):
        return None
    classes = [*known, *other_classes((c for _, part in pairs for c in part.classes), known)]
    counts = np.zeros((len(classes), len(classes)), np.int64)
    for model, part in pairs:
        said = outputs_for(model, part, np.arange(len(part))).argmax(1)
        np.add.at(counts, (fleet_labels(np.asarray(part.targets), part.classes, classes), said), 1)
    return Confusion(classes, counts.tolist())


def held_out_of(run: Run, devices: Sequence[SimulatedDevice]) -> dict[str, Windows]:
    """Truly labelled, and with any neighbours' readings."""
    sharing = filter(_has_data, run.devices if run.job.graph.readings else ())
    datasets = {
        each.name: each.dataset(honest=True) for each in sharing if each.conditions.shares_readings
    }
    shared = {name: (each.train, each.held_out) for name, each in datasets.items()}
    return among_neighbours(
        run.job, {x.name: x.dataset(honest=True).held_out for x in devices}, shared
    )


def spread_of(run: Run, devices: Sequence[SimulatedDevice], final: bytes) -> Spread | None:
    """Each device's score with the model that it serves, on its truly labelled held-out windows."""
    load, scores = functools.lru_cache(8)(Predictor), {}
    held_out = held_out_of(run, devices)
    for device in devices:
        if len(windows := held_out[device.name]):
            scores[device.name] = evaluate(load(run.served(device) or final), run.job, windows)
    usual = next(iter(scores.values()), {})
    metric = "false_alarm_rate" if "false_alarm_rate" in usual else headline(usual)
    values = {name: each.get(metric, math.nan) for name, each in scores.items()}
    values = {name: value for name, value in values.items() if math.isfinite(value)}
    return Spread(metric, values) if values else None


def timelines_of(job: Job, devices: Mapping[str, tuple[Predictor, Windows]]) -> list[Timeline]:
    """Of the few devices with the most faults missed or false alarms."""

    def errors(name: str) -> float:
        metrics = evaluate(devices[name][0], job, devices[name][1])
        missed = metrics.get("faults", 0) - metrics.get("faults_found", 0)
        return missed + metrics.get("false_alarms", 0) + 0.5 * ("faults" in metrics)

    scored = [
        name for name, (model, windows) in devices.items() if len(windows) and model.threshold
    ]
    found = []
    for name in sorted(scored[:_RANKED_DEVICES], key=errors, reverse=True)[:_TIMELINES]:
        model, windows = devices[name]
        scores = np.nan_to_num(outputs_for(model, windows, np.arange(len(windows))), nan=1e30)
        flags = np.zeros(len(windows)) if windows.targets is None else windows.targets[:, 0]
        firsts = thinned(np.arange(len(windows)), _TIMELINE_POINTS)
        peaks, faults = (
            np.maximum.reduceat(x, firsts) for x in (scores.ravel(), np.abs(flags) > 0)
        )
        found.append(
            Timeline(name, len(windows), model.threshold or 0, peaks.tolist(), faults.tolist())
        )
    return found


def bill_of(run: Run) -> Bill:
    """A month's traffic. After a shorter job the link idles, and a longer job is averaged."""
    link, busy = run.job.link, run.seconds / cost.SECONDS_A_MONTH
    # The virtual link carries heartbeats, but has no need of MQTT's pings.
    quiet = cost.idle_bytes_a_month(link.heartbeat, link.heartbeat, link.disconnect)
    idle = link.idle_bytes_a_month - quiet * min(busy, 1)
    joined = run.aggregator.core.fleet.roster.by_name
    places = [(run.billed_before[at], each) for at, each in enumerate(run.devices)]
    spent = [before + each.billed for before, each in places if before or each.name in joined]
    billed = np.array(spent) / max(busy, 1) + idle
    return Bill(*(np.quantile(billed, [0, 0.5, 1]) / 1e6).tolist())
