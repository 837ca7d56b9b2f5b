"""Uses an exported model as its task says: reads its logs, predicts, and measures."""

import math
from collections.abc import Sequence

import msgspec
import numpy as np

from covey.classes import other_classes
from covey.data import Windows
from covey.errors import InputError
from covey.faults import Fault
from covey.job import Job
from covey.job.traits import Trait
from covey.job_file import parse_job
from covey.logs.names import listed
from covey.predictor import SETTINGS, Predictor
from covey.sensors import tamed
from covey.sources import source_of
from covey.tasks import task_of
from covey.tasks.task import Metrics, Prediction, ScoredSet

_NO_NUMBER = "the model gives no number for these readings. Check the sensors."


def job_of(model: Predictor, settings: tuple[str, ...] = ()) -> Job:
    """Enough of the job that trained the model to read logs as it did."""
    try:
        data, task = msgspec.json.decode(model.metadata["covey.data"]), model.metadata["covey.task"]
        sections = msgspec.json.decode(model.metadata.get(SETTINGS, "{}"), type=dict[str, dict])
    except (KeyError, msgspec.DecodeError):
        raise InputError(
            f"{model.name} does not say which columns it reads",
            "Use a model that Covey released: `covey export -o model.onnx`.",
        ) from None
    table = sections | {"name": "model", "data": data, "model": {"task": task}}
    job = parse_job({**table, "release": {"rule": "always"}}, settings, model.name)
    if model.window_shape not in (None, [job.data.window, len(job.data.channels)]):
        raise InputError(
            f"{model.name} was built for another window or number of channels",
            "Leave data.window as it is, and give data.channels one name for each input.",
        )
    return job


def describe(model: Predictor, job: Job, windows: np.ndarray) -> list[Prediction]:
    """The model's outputs as named values, one record for each window.

    A window that the model can't take has a `sensor_fault`, and no answer unless that is an alarm.
    """
    task, target, faults = task_of(job), job.data.target, dict[int, Fault]()
    if Trait.ROWS in source_of(job.data).gives:
        windows, faults = tamed(windows, job.data.channels, model.profile)
    named = {"target": target} if target and Trait.VALUES in task.gives else {}
    described = [named | each for each in task.describe(model, job.data, windows)]
    for at, fields in enumerate(described):
        if at in faults or not all(map(_is_finite, fields.values())):
            if not task.has_threshold:
                fields |= {key: _blank(each) for key, each in fields.items() if key != "target"}
            fields["sensor_fault"] = str(faults.get(at, _NO_NUMBER))
    return described


def _is_finite(value: object) -> bool:
    if isinstance(value, list):
        return math.isfinite(sum(value))
    return not isinstance(value, float) or math.isfinite(value)


def _blank(value: object) -> list[None] | None:
    return [None] * len(value) if isinstance(value, list) else None


def evaluate(model: Predictor, job: Job, *parts: Windows) -> Metrics:
    return evaluate_each(job, [(model, part) for part in parts])


def evaluate_each(
    job: Job, pairs: Sequence[tuple[Predictor, Windows]], unscored_normal: int = 0
) -> Metrics:
    task = task_of(job)
    test = ScoredSet(
        job.data,
        [(model, task.inputs(part)) for model, part in pairs if len(part)],
        unscored_normal,
    )
    if not test.pairs:
        raise InputError("there are no windows to score", "Give it longer logs.")
    outputs = test.each(Predictor.__call__)
    return {**task.metrics(test, outputs), "windows": len(outputs)}


def unknown_classes(model: Predictor, windows: Windows) -> dict[str, int]:
    """The labels that the model lacks, each with its number of windows."""
    others = other_classes(windows.classes, model.classes) if windows.classes else []
    return {name: int(np.sum(windows.targets == windows.classes.index(name))) for name in others}


def unknown_classes_note(model: Predictor, windows: Windows) -> list[str]:
    if not (unknown := unknown_classes(model, windows)):
        return []
    return [
        f"{sum(unknown.values()):,} of {len(windows):,} windows count as misses, as the model "
        f"lacks their labels: {listed(list(unknown))}. Its classes are {listed(model.classes)}."
    ]


def caveats(job: Job, metrics: Metrics) -> list[str]:
    return task_of(job).caveats(job.data, metrics)
