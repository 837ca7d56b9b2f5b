"""Scores a finished rehearsal: on the test logs or held-out windows, with the right models."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from covey.algorithms import has_personal_models
from covey.data import Dataset, Windows
from covey.evaluation import caveats, evaluate_each
from covey.job import Job
from covey.outputs import Outputs
from covey.predictor import PERSONAL, Predictor
from covey.tasks import task_of
from covey.tasks.task import Metrics
from simulations.engine.run import Run
from simulations.fleet.corpus import open_tests
from simulations.fleet.graph import among_neighbours
from simulations.outputs import OWN_MODEL
from simulations.report import measures
from simulations.report.records import SimulationReport

Models = Mapping[str, Predictor]
"""By device."""

_UNMATCHED = (
    "the test logs were scored with the fleet's model; to use each device's own, name every "
    "test file or folder after a device that trained"
)
_HELD_OUT = "the training devices' held-out windows"
_SET_THE_THRESHOLD = (
    "the held-out windows also set the threshold; only --test can show the true false-alarm rate"
)


def score(
    run: Run, report: SimulationReport, out: Outputs, test: Path | None, test_data: Dataset | None
) -> list[Windows]:
    """Fills in the report's scores. Returns the windows that were scored."""
    job, path = run.aggregator.core.run.settings.job, Path(report.model)
    # A device that sat out, as for absurd readings, says nothing of the model.
    declined = {each.id for each in report.devices if each.state == "declined"}
    devices = measures.scored_devices(run)
    devices = [each for each in devices if each.name not in declined] or devices
    sound = {x.name: x.dataset(honest=True).open(job) for x in measures.believed(run, devices)}
    own: Models = {}
    if has_own_models(job):
        served = {each.name: model for each in devices if (model := run.served(each))}
        # The names came from files, so each is safe as a file's name.
        out.write({OWN_MODEL.format(name): model for name, model in served.items()})
        own = {name: Predictor(model) for name, model in served.items()}
    fleets = Predictor.from_file(path)
    parts = [test_data.train] if test_data else [each.held_out for each in sound.values()]
    pairs, names = [(fleets, part) for part in parts], ["the test logs"] if test else [*sound]
    if test is None and job.graph.readings:
        held = measures.held_out_of(run, devices)
        pairs = [(own.get(name, fleets), held[name]) for name in sound]
        report.metrics, report.scored_on = evaluate_each(job, pairs), _HELD_OUT
    elif test is None:
        if owners := [name for name in own if name in sound]:
            pairs, names = [(own[name], sound[name].held_out) for name in owners], owners
        report.metrics = _on_held_out(own or dict.fromkeys(sound, fleets), sound, job)
        report.scored_on = _HELD_OUT
        if len(run.devices) > measures.SCORED_DEVICES:
            report.scored_on = f"the held-out windows of {len(sound)} of the training devices"
        report.notes += [_SET_THE_THRESHOLD] * task_of(job).has_threshold
    elif own and (tests := open_tests(test, job, own)):
        sharing = {each.name for each in devices if each.conditions.shares_readings}
        tests = among_neighbours(job, tests, {k: [x] for k, x in tests.items() if k in sharing})
        pairs, names = [(own[name], windows) for name, windows in tests.items()], [*tests]
        report.metrics = evaluate_each(job, pairs)
        report.scored_on = "the test logs, each by its device's model"
    elif own:
        report.notes.append(_UNMATCHED)
    report.notes += _personal_notes(own, job, on_held_out=test is None)
    report.notes += caveats(job, report.metrics)
    report.confusion = measures.confusion_of(pairs)
    if task_of(job).has_threshold:
        whole = (
            pairs
            if test
            else [(x, _in_order(sound[k])) for k, (x, _) in zip(names, pairs, strict=True)]
        )
        report.timelines = measures.timelines_of(job, dict(zip(names, whole, strict=True)))
    report.spread = measures.spread_of(run, devices, path.read_bytes())
    return parts


def _in_order(dataset: Dataset) -> Windows:
    train, held_out = dataset.train, dataset.held_out
    starts, flags = np.r_[train.starts, held_out.starts], np.r_[_flags(train), _flags(held_out)]
    return Windows(train.table, starts, train.window, (), flags[:, None]).subset(np.argsort(starts))


def has_own_models(job: Job) -> bool:
    """Whether each device serves a file of its own, which it makes from the release."""
    return task_of(job).calibrates_on_device(job) or has_personal_models(job)


def own_model_notes(job: Job) -> list[str]:
    """A caveat for sweeps and comparisons, which score only the fleet's model."""
    own = has_own_models(job)
    return ["the score is of the fleet's model, not of the one that each device makes of it"] * own


def _on_held_out(models: Models, datasets: Mapping[str, Dataset], job: Job) -> Metrics:
    """Scores on the held-out windows, and on every labelled anomaly, as none of those trains."""
    owners = [(models[name], datasets[name]) for name in models if name in datasets]
    pairs = [(model, dataset.held_out) for model, dataset in owners]
    if not any(len(windows) for _, windows in pairs):
        return {}
    if not task_of(job).has_threshold:
        return evaluate_each(job, pairs)
    for at, (model, dataset) in enumerate(owners):
        whole = _in_order(dataset)
        held = np.isin(whole.starts, dataset.held_out.starts)
        pairs[at] = model, whole.subset(held | (np.abs(_flags(whole)) > 0))
    unscored = sum(int((_flags(dataset.train) == 0).sum()) for _, dataset in owners)
    return evaluate_each(job, pairs, unscored)


def _personal_notes(models: Models, job: Job, *, on_held_out: bool) -> list[str]:
    if not has_personal_models(job):
        return []
    count = sum(PERSONAL in model.metadata for model in models.values())
    flattered = "; the held-out windows also chose them, so only --test can show their true gain"
    return [f"{count} of {len(models)} devices serve a personal model" + flattered * on_held_out]


def _flags(windows: Windows) -> np.ndarray:
    return np.full(len(windows), np.nan) if windows.targets is None else windows.targets[:, 0]
