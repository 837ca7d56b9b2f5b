"""Forecasts with a `[forecast]` section: many steps, a season, a band, and further inputs.

Each window is divided by its own size, and so is what is forecast from it. So meters of any size
share one model, and each counts alike in training and at the gate.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
from msgspec.structs import replace

from covey.data import Windows
from covey.data.ahead import InputsAhead
from covey.data.rows import ExampleSpec
from covey.data.view import thinned
from covey.graph import losses, ops
from covey.graph.objective import Objective, fitted
from covey.graph.ops import elementwise as op
from covey.graph.tensor import BATCH, Tensor, constant, placeholder, scope
from covey.job import Job
from covey.job.data import Data
from covey.job.traits import Conflict, Trait
from covey.plan.feed import CALENDAR, KNOWN
from covey.predictor import Predictor, outputs_for
from covey.profile import Profile, Summary
from covey.tasks import band
from covey.tasks.regress import Regress
from covey.tasks.task import Array, Examples, Metrics, ModelParts, Prediction, ScoredSet
from covey.wire.answers import DeviceScore

_LEAST_SIZE = 1e-12
_FARTHEST = 8.0
"""In a window's sizes. A meter that wakes from 0 must not be all that the model learns from."""
_SAMPLED_WINDOWS = 500


def _mean(x: Tensor, axis: int = 1) -> Tensor:
    return ops.reduce("ReduceMean", x, [axis])


def _deviation(x: Tensor, axis: int = 1) -> Tensor:
    centred = x - _mean(x, axis)
    return op("Sqrt", _mean(centred * centred, axis))


def _size(x: Tensor) -> Tensor:
    return _mean(op("Abs", x)) + _deviation(x) + _LEAST_SIZE


def _sizes(rows: Array) -> Array:
    return np.abs(rows).mean(1, keepdims=True) + rows.std(1, keepdims=True) + _LEAST_SIZE


class ForecastSteps(Regress):
    """Its network predicts the difference from the seasonal mean, or else from the last value."""

    gives = Trait.VALUES
    section = used_section = "forecast"
    architecture = "seasonal"
    reads_rows = predicts_channels = True
    has_range, lead = False, 0.0

    def __init__(self, job: Job) -> None:
        self._settings, self._data = settings, data = job.forecast, job.data
        self._ahead = data.horizon + np.arange(settings.steps)
        self.baseline_name, self.has_band = "repeating the last value", bool(settings.quantiles)
        if settings.season:
            self.baseline_name = "the best of the last value, the last season and the seasonal mean"

    def conflicts(self, job: Job) -> Iterator[Conflict]:
        settings, data = self._settings, self._data
        yield (
            job.augment.rotation or job.augment.scaling or job.augment.jitter,
            "a forecast's target would not be varied with its window",
            "Remove [augment].",
        )
        yield (
            not data.can_persist or not set(settings.known) <= set(data.channels) - {data.target},
            "[forecast] needs its target, and each of forecast.known, among data.channels",
            "Add them there. The target itself can't be known in advance.",
        )
        yield (
            (settings.quantiles or settings.known) and not data.target,
            "forecast.quantiles and forecast.known are for one target",
            "Set data.target.",
        )
        yield (
            data.window < max(settings.season or 2, settings.steps * bool(settings.known)),
            "data.window is shorter than a season, or than the steps that are known",
            "Raise it. Seven seasons is a good start.",
        )
        yield (
            (settings.known or settings.calendar) and job.model.is_imported,
            "an .onnx architecture reads only the window, and no calendar or known values",
            "Remove forecast.calendar and forecast.known.",
        )
        yield (
            settings.quantiles and job.personal.layers,
            "a device's band is that of the release, and not of a personal model",
            "Remove forecast.quantiles, or [personal].",
        )

    # Targets.

    def example_spec(self, data: Data) -> ExampleSpec:
        steps, calendar = self._settings.steps, self._settings.calendar
        return ExampleSpec(data, "none", "source", data.horizon + steps - 1, steps, calendar)

    def numeric_targets(self, data: Data) -> list[str | None]:
        return [None]

    def stated_targets(self, job: Job) -> list[tuple[float, float] | None]:
        return [(1.0, 1.0)]

    def summarise(self, summary: Summary, windows: Windows, data: Data) -> Summary:
        """All that the model needs to know of the target is whether it is ever negative."""
        chosen = thinned(np.arange(len(windows)), _SAMPLED_WINDOWS)
        lowest = outputs_for(lambda x: self._own(x).min((1, 2)), windows, chosen).min()
        return replace(summary, target_mean=(float(lowest < 0),), target_std=(1.0,))

    def inputs(self, windows: Windows) -> Windows:
        if not (self._settings.known or self._settings.calendar):
            return windows
        return dataclasses.replace(windows, table=InputsAhead(windows, self._data, self._settings))

    @property
    def _predicted(self) -> list[int]:
        channels, target = self._data.channels, self._data.target
        return [channels.index(target)] if target else [*range(len(channels))]

    def _own(self, windows: Array) -> Array:
        return windows[:, :, self._predicted]

    def _same_phase(self) -> Array:
        """[seasons, steps]: the rows that lie whole seasons before each step, the newest first."""
        season, last = self._settings.season or 1, self._data.window - 1
        newest = last - -self._ahead % season
        seasons = self._data.window // season if self._settings.season else 1
        return np.asarray(newest - season * np.arange(seasons)[:, None])

    # The model.

    def objective(self, model: ModelParts) -> Objective:
        job, settings, x = model.job, self._settings, model.windows
        own = ops.gather(x, constant(self._predicted, np.int64), 2)
        count, size = settings.steps * own.shape[2], _size(own)
        others, read = self._read(x)
        y = fitted(
            job,
            model.network(x if model.in_target_units else read, count),
            "step of each target",
            count,
        )
        shape, targets = [BATCH, settings.steps, own.shape[2]], model.targets(count)
        with scope("output"):
            seasons = ops.gather(own, constant(self._same_phase(), np.int64), 1)
            base = ops.reshape(_mean(seasons), shape)
            values = ops.reshape(y, shape)
            if model.in_target_units:
                y = (values - base) / size
            else:
                values = values * size + base
            outputs = {"values": ops.reshape(values, shape[:2]) if job.data.target else values}
            if settings.quantiles:
                outputs |= self._band(outputs["values"], own, seasons, model.profile)
        with scope("loss"):
            wanted = op("Clip", (ops.reshape(targets, shape) - base) / size, -_FARTHEST, _FARTHEST)
            loss = losses.error_loss(job.model.loss or "mse", y - ops.reshape(wanted, y.shape))
        metadata = band.normal_band(settings.quantiles) if settings.quantiles else {}
        return Objective([x, *others, targets], outputs, loss, metadata, 1 + len(others))

    def _read(self, x: Tensor) -> tuple[list[Tensor], Tensor]:
        """The further inputs, and the sequence that the architecture reads."""
        settings, rows, inputs, parts = self._settings, x.shape[1], [], [x / _size(x)]
        if settings.known:
            inputs.append(
                coming := placeholder(KNOWN, [BATCH, settings.steps, len(settings.known)])
            )
            places = constant([*map(self._data.channels.index, settings.known)], np.int64)
            whole = ops.concat([ops.gather(x, places, 2), coming], 1)
            parts.append(ops.take(whole / _size(whole), 1, settings.steps, rows + settings.steps))
        if settings.calendar:
            inputs.append(calendar := placeholder(CALENDAR, [BATCH, 2]))
            hour, day = ops.split(ops.reshape(calendar, [BATCH, 1, 2]), 2, 2)
            # A linear layer can't tell rows of one channel apart unless they differ, so each row
            # has one harmonic of the week: enough of them make any hour of any day.
            harmonics = ops.reshape(ops.cast(ops.flip(ops.arange(rows), 0)) + 1, [rows, 1])
            angles = (day + hour / 24) * (2 * math.pi / 7) * harmonics
            parts += [op("Sin", angles), op("Cos", angles)]
        return inputs, ops.concat(parts, 2)

    def _band(
        self, values: Tensor, own: Tensor, seasons: Tensor, profile: Profile
    ) -> dict[str, Tensor]:
        """A step's spread is how its hour has varied from season to season, or the window has."""
        spread, least = _deviation(own), 1e-3 * _size(own)
        if seasons.shape[1] > 2:
            usual, steps = (
                ops.reshape(_deviation(seasons), [BATCH, -1, 1]),
                np.arange(values.shape[1]),
            )
            near = constant((steps[:, None] + [-1, 0, 1]).clip(0, steps[-1]), np.int64)
            spread = ops.reshape(_mean(ops.gather(usual, near, 1), 2), usual.shape)
            spread = spread + 0.3 * _mean(usual)
        spread = ops.reshape(ops.expand(spread + least, [*values.shape, 1]), values.shape)
        quantiles = band.quantiles_around(values, spread, len(self._settings.quantiles))
        if not profile.target_mean[0]:  # No device has read under 0, so only one that now does may.
            under = ops.cast(op("Less", ops.reduce("ReduceMin", own, [1]), 0))
            quantiles = op("Max", quantiles, under * -3e38)
        return {band.QUANTILES: quantiles, band.SPREAD: spread}

    # The gate.

    def baseline(self, windows: Array, data: Data, profile: Profile) -> Array:
        return self._own(windows)[:, self._same_phase()].mean(1).reshape(len(windows), -1)

    def baselines(self, data: Data, profile: Profile) -> Mapping[str, Callable[[Array], Array]]:
        rows = self._same_phase()
        last = np.full_like(rows[:1], data.window - 1)
        sets = {"persistence_": last, "last_season_": rows[:1], "seasonal_mean_": rows}

        def mean_of(chosen: Array) -> Callable[[Array], Array]:
            return lambda x: self._own(x)[:, chosen].mean(1).reshape(len(x), -1)

        return {k: mean_of(x) for k, x in sets.items() if self._settings.season or x is last}

    def _units(self, windows: Array) -> Array:
        return np.tile(_sizes(self._own(windows))[:, 0], self._settings.steps)

    def residuals(self, windows: Array, targets: Array, data: Data, profile: Profile) -> Array:
        wanted = (targets - self.baseline(windows, data, profile)) / self._units(windows)
        return np.asarray(wanted.clip(-_FARTHEST, _FARTHEST))

    def losses_on(self, examples: Examples, outputs: Array, profile: Profile) -> Array:
        assert examples.targets is not None
        errors = self.errors(outputs, examples.targets[examples.indices])
        relative = errors / outputs_for(self._units, examples.windows, examples.indices)
        return np.square(np.nan_to_num(relative, nan=_FARTHEST).clip(-_FARTHEST, _FARTHEST)).mean(1)

    def sketched(self, model: Predictor, examples: Examples) -> Array | None:
        errors = band.errors_in_spreads(model, examples)
        return None if errors is None else band.for_sketch(errors)

    def release_metadata(self, scores: Sequence[DeviceScore], job: Job) -> dict[str, str]:
        return band.fleet_band(scores, self._settings.quantiles)

    def calibrates_on_device(self, job: Job) -> bool:
        return bool(self._settings.quantiles)

    def device_metadata(
        self, model: Predictor, held_out: Examples, seen: Examples
    ) -> dict[str, str]:
        return band.device_band(band.errors_in_spreads(model, held_out), self._settings.quantiles)

    # An exported model.

    def _channels(self, data: Data, errors: Array) -> int:
        return len(self._predicted)

    def metrics(self, test: ScoredSet, outputs: Array) -> Metrics:
        covered = band.coverage(test, self._settings.quantiles)
        return super().metrics(test, outputs) | covered

    def caveats(self, data: Data, metrics: Metrics) -> list[str]:
        return [f"the model does not beat {self.baseline_name}"] * (metrics.get("skill", 1) <= 0)

    def describe(self, model: Predictor, data: Data, windows: Array) -> list[Prediction]:
        outputs = model.named_outputs(windows)
        if data.target:
            return band.with_band(outputs, self._settings.quantiles)
        values = next(iter(outputs.values())).reshape(len(windows), -1, len(data.channels))
        names = [f"prediction.{name}" for name in data.channels]
        return [dict(zip(names, map(band.as_field, each.T), strict=True)) for each in values]
