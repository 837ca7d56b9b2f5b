"""`covey.Model`: a released model, used on arrays, data frames and files."""

import contextlib
import os
import re
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from covey import evaluation
from covey.data.ahead import LiveInputs
from covey.data.in_memory import as_numbers, holds_windows, is_frame, shape_error, write_log
from covey.datasets import example_spec, open_dataset
from covey.errors import InputError
from covey.job import Job
from covey.predictor import Predictor
from covey.sensors import logs_out_of_range, out_of_range
from covey.sources import source_of
from covey.tasks import has_range
from covey.tasks.task import Metrics, Prediction

_VALUES_AT_ONCE = 1 << 18
_TABLE = "the table"
"""The name of the passing file that holds what was given in memory."""


class Model:
    """A release: the path of its ONNX file, or the file's bytes. It needs only the plain install.

    What `covey predict` would note, such as readings that are out of range, is a warning.
    """

    channels: tuple[str, ...]
    """In the order of an array's last axis."""
    window: int
    """How many rows a window has."""
    classes: tuple[str, ...]
    task: str
    release: int
    threshold: float | None
    """An anomaly score above it is an alarm."""

    def __init__(self, model: str | os.PathLike[str] | bytes) -> None:
        loaded = Predictor(model) if isinstance(model, bytes) else Predictor.from_file(Path(model))
        self._predictor, self._job = loaded, (job := evaluation.job_of(loaded))
        self.channels, self.window, self.task = job.data.channels, job.data.window, job.model.task
        self.classes, self.threshold = loaded.classes, loaded.threshold
        self.release = int(loaded.metadata.get("covey.release", 0))

    def predict(self, data: Any) -> list[dict[str, Any]]:
        """One prediction for each window, with the fields of `covey predict --json`.

        `data` is a file, a folder or a data frame, which is read as the job's logs were. Or it is
        an array at the model's own rate: rows, windows, or uint8 images of its size.
        """
        notes: list[str] = []
        if isinstance(data, str | os.PathLike) or is_frame(data):
            with self._as_logs(data) as path:
                found = [*predictions_in(path, self._predictor, self._job, notes)]
            if is_frame(data):
                found = [each | {"source": _TABLE} for each in found]
        else:
            found = [*self._of_array(data, notes)]
        _warn(notes)
        return found

    def evaluate(self, data: Any) -> dict[str, float]:
        """The figures of `covey evaluate`, on labelled logs, a data frame or `(X, y)`."""
        apart = not isinstance(data, str | os.PathLike) and holds_windows(data)
        job = evaluation.job_of(self._predictor, (f"data.stride={self.window}",) * apart)
        with self._as_logs(data) as path:
            metrics, _, notes = scores_on(path, self._predictor, job)
        _warn(notes)
        return dict(metrics)

    @contextlib.contextmanager
    def _as_logs(self, data: Any) -> Iterator[Path]:
        if isinstance(data, str | os.PathLike):
            yield Path(data)
            return
        with tempfile.TemporaryDirectory(prefix="covey-") as folder:
            write_log(data, example_spec(self._job), path := Path(folder, _TABLE))
            try:
                yield path
            except InputError as error:
                raise InputError(_as_given(error.cause), _as_given(error.fix)) from None

    def _of_array(self, given: Any, notes: list[str]) -> Iterator[Prediction]:
        job, values, width = self._job, as_numbers(given), len(self.channels)
        if job.forecast.calendar or job.forecast.known:
            raise InputError(
                "this model also reads times", "Give a data frame or a file with them."
            )
        if job.data.rate and np.asarray(given).dtype.kind != "f":
            raise InputError("sound must be floats, in −1 to 1", "Scale it, or give its file.")
        if side := job.data.size:
            if values.shape[-3:] != (side, side, 3) or np.asarray(given).dtype != np.uint8:
                raise InputError(f"an image must be uint8 [{side}, {side}, 3]", "Or give its file.")
            values = values.reshape(-1, side * side, 3) / 255
        elif values.shape[1:] in ((), (width,)) and values.ndim and len(values) >= self.window:
            rows = values.reshape(len(values), -1)
            cut = np.lib.stride_tricks.sliding_window_view(rows, self.window, 0)
            values = cut[:: job.data.step].swapaxes(1, 2)
        if not side and values.shape[1:] != (self.window, width):
            raise shape_error(as_numbers(given), job.data)
        size = max(1, _VALUES_AT_ONCE // (self.window * width))
        for start in range(0, len(values), size):
            windows = np.ascontiguousarray(values[start : start + size])
            notes += _range_notes(windows, self._predictor, job, "the array")
            yield from evaluation.describe(self._predictor, job, windows)


def _as_given(text: str) -> str:
    return re.sub(rf"{re.escape(tempfile.gettempdir())}/covey-\w+/(?={_TABLE})", "", text)


def _warn(notes: list[str]) -> None:
    for note in dict.fromkeys(notes):
        warnings.warn(_as_given(note), stacklevel=3)


def _range_notes(windows: np.ndarray, model: Predictor, job: Job, source: str) -> list[str]:
    readings = windows.reshape(-1, len(job.data.channels))
    fault = has_range(job) and out_of_range(readings, job.data.channels, model.profile)
    return [f"{source}: {fault}"] if fault else []


def predictions_in(
    path: Path, model: Predictor, job: Job, notes: list[str]
) -> Iterator[dict[str, Any]]:
    """For each window of some logs. `notes` are added to, with each kind of trouble once."""
    ahead, troubles = LiveInputs(path, job.data, job.forecast), dict[object, str]()
    for batch in source_of(job.data).scan(path, job.data, notes):
        for note in _range_notes(batch.windows, model, job, batch.source):
            troubles.setdefault(note.removeprefix(batch.source), note)
        if len((batch := ahead.extend(batch)).rows):
            described = evaluation.describe(model, job, batch.windows)
            for place, fields in zip(batch.places(), described, strict=True):
                if fault := fields.get("sensor_fault"):
                    troubles.setdefault(
                        f": {fault}", f"{batch.source}, row {place['row']}: {fault}"
                    )
                yield place | fields
        if ahead.lacking:
            lack = "its last windows give no prediction, as no log has their known values"
            troubles.setdefault(batch.source, f"{batch.source}: {lack} (forecast.known)")
    notes += troubles.values()


def scores_on(path: Path, model: Predictor, job: Job) -> tuple[Metrics, dict[str, int], list[str]]:
    """With the labels that the model lacks, and notes."""
    dataset = open_dataset(path, job, held_out=0)
    unknown = evaluation.unknown_classes(model, dataset.train)
    lacking = evaluation.unknown_classes_note(model, dataset.train)
    if sum(unknown.values()) == len(dataset.train):
        raise InputError(f"{path} has none of the model's classes", lacking[0])
    metrics = evaluation.evaluate(model, job, dataset.train)
    outside = has_range(job) and logs_out_of_range(dataset.train, job.data, model.profile)
    notes = [*dataset.notes, *lacking, *evaluation.caveats(job, metrics)]
    return metrics, unknown, notes + [f"{path}: {outside}"] * bool(outside)
