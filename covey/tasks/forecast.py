"""Forecasting: regression on the row that lies `data.horizon` rows after the window.

With no `data.target`, every channel is forecast. A target that is not a channel has no last value
to go on from, and is treated as in regression.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from msgspec.structs import replace

from covey.data import Windows
from covey.data.rows import ExampleSpec
from covey.graph import ops
from covey.graph.tensor import BATCH, Tensor, apply, placeholder
from covey.job import Job
from covey.job.data import Data
from covey.job.tasks import ForecastSettings
from covey.job.traits import Conflict, Trait
from covey.plan.feed import NEIGHBOUR_CHANNELS, NEIGHBOURS
from covey.predictor import Predictor, outputs_for
from covey.profile import Profile, Summary
from covey.tasks.forecast_steps import ForecastSteps
from covey.tasks.regress import Regress
from covey.tasks.task import Array, ModelParts, Prediction, Task, short

_SAMPLED_WINDOWS = 2000
_UNHEARD = 0.1
_FARTHEST = 8.0
"""In the target's spreads. A difference beyond it is a broken sensor's, and counts as none."""


def last_values(windows: Array, data: Data) -> Array:
    return windows[:, -1, [data.channels.index(data.target)] if data.target else slice(None)].copy()


class Forecast(Regress):
    """Its network predicts the change from the window's last value."""

    gives = Trait.VALUES
    section = used_section = "forecast"
    reads_rows = True
    architecture = "autoregressive"
    predicts_channels = True
    baseline_name, lead = "repeating the last value", 0.0

    def defaults(self, table: Mapping[str, Any]) -> dict[str, object]:
        given = table.get("forecast")
        stated = isinstance(given, Mapping) and given not in ({}, {"steps": 1})
        if isinstance(graph := table.get("graph"), Mapping) and graph.get("readings"):
            return {"model.architecture": "spatial"}
        return {"model.architecture": "seasonal"} if stated else {}

    def configured(self, job: Job) -> Task:
        if job.graph.readings and job.forecast == ForecastSettings(steps=job.forecast.steps):
            return ForecastAmongNeighbours(job.forecast.steps)
        return self if job.forecast == ForecastSettings() else ForecastSteps(job)

    def conflicts(self, job: Job) -> Iterator[Conflict]:
        yield (
            job.augment.rotation or job.augment.scaling,
            "a forecast's target would not turn or stretch with its window",
            "Remove augment.rotation and augment.scaling.",
        )

    def example_spec(self, data: Data) -> ExampleSpec:
        return ExampleSpec(data, "none" if data.can_persist else "number", horizon=data.horizon)

    def numeric_targets(self, data: Data) -> list[str | None]:
        return [None] * (1 if data.target else len(data.channels))

    def stated_targets(self, job: Job) -> list[tuple[float, float] | None]:
        names = [job.data.target] if job.data.target else job.data.channels
        stated = [job.privacy.normalisation.get(name) for name in names]
        # A change is centred on zero, and seldom beyond the spread.
        return [each and (0.0, each[1]) for each in stated] if job.data.can_persist else stated

    def summarise(self, summary: Summary, windows: Windows, data: Data) -> Summary:
        """The target's change may be far smaller than its spread."""
        if not data.can_persist or windows.targets is None:
            return summary
        chosen = np.arange(0, len(windows), -(-len(windows) // _SAMPLED_WINDOWS))
        last = outputs_for(lambda batch: last_values(batch, data), windows, chosen)
        sizes = np.sqrt(((windows.targets[chosen].astype(np.float64) - last) ** 2).mean(0))
        return replace(summary, target_mean=(0.0,) * len(sizes), target_std=tuple(sizes.tolist()))

    def architecture_for(self, data: Data) -> str:
        return self.architecture if data.can_persist else Regress.architecture

    def _baseline_graph(self, model: ModelParts) -> Tensor:
        data = model.job.data
        if not data.can_persist:
            return super()._baseline_graph(model)
        last = ops.reshape(ops.take(model.windows, 1, data.window - 1, data.window), [BATCH, -1])
        if data.target is None:
            return last
        channel = data.channels.index(data.target)
        return ops.take(last, 1, channel, channel + 1)

    def baseline(self, windows: Array, data: Data, profile: Profile) -> Array:
        if data.can_persist:
            return last_values(windows, data)
        return super().baseline(windows, data, profile)

    def baselines(self, data: Data, profile: Profile) -> Mapping[str, Callable[[Array], Array]]:
        [baseline] = super().baselines(data, profile).values()
        return {"persistence_" if data.can_persist else "mean_": baseline}

    def predictions(self, model: Predictor, data: Data, outputs: Array) -> list[Prediction]:
        names = ["prediction"] if data.target else [f"prediction.{c}" for c in data.channels]
        return [dict(zip(names, map(short, row), strict=True)) for row in outputs]


class ForecastAmongNeighbours(Forecast):
    """It also reads its neighbours. They all measure one thing, so every step is in fleet units."""

    reads_neighbours = True

    def __init__(self, steps: int) -> None:
        self._steps = steps

    def example_spec(self, data: Data) -> ExampleSpec:
        last = data.horizon + self._steps - 1
        return ExampleSpec(data, "none", horizon=last, steps=self._steps, calendar=True)

    def numeric_targets(self, data: Data) -> list[str | None]:
        return [None] * self._steps

    def _reads(self, model: ModelParts) -> tuple[list[Tensor], Tensor]:
        data = model.job.data
        gaps = placeholder(NEIGHBOURS, [BATCH, data.window, NEIGHBOUR_CHANNELS])
        at = data.channels.index(data.target or "")
        farthest = _FARTHEST * model.profile.scale[at]
        sound = ops.cast(ops.elementwise("Less", ops.elementwise("Abs", gaps), farthest))
        near = gaps * sound / model.units.scale[at]
        # Some windows train with no neighbour, so that the model can do without them.
        ones = ops.zeros([BATCH, 1, 1]) + 1
        heard = ops.elementwise("Sign", apply("Dropout", [ones], ones.shape, ratio=_UNHEARD))
        return [gaps], ops.concat([model.normalised, near * heard], 2)

    def baseline(self, windows: Array, data: Data, profile: Profile) -> Array:
        return np.tile(last_values(windows, data), self._steps)

    def _channels(self, data: Data, errors: Array) -> int:
        return 1
