"""Remaining life: how long a unit has until it fails, up to `life.cap`.

A window of a unit that has not failed is censored: its life is at least what the unit went on to
run. Its target is minus that bound, and only a prediction under the bound is an error.
"""

from collections.abc import Iterator, Sequence

import numpy as np
from msgspec.structs import replace

from covey.data import Windows
from covey.data.rows import ExampleSpec
from covey.graph import losses, ops
from covey.graph.objective import Objective, fitted
from covey.graph.ops import elementwise as op
from covey.graph.tensor import scope
from covey.job import Job
from covey.job.data import Data
from covey.job.tasks import LifeSettings
from covey.job.traits import Conflict, Need, Trait
from covey.predictor import Predictor
from covey.profile import Profile, Summary
from covey.tasks import band
from covey.tasks.regress import Regress
from covey.tasks.task import Array, Examples, Metrics, ModelParts, Prediction, ScoredSet, Task
from covey.wire.answers import DeviceScore

_USUAL = LifeSettings()
_CENSORED = (
    "ridge regression can't learn from units that have not failed",
    'Set train.method = "local", and choose an architecture that takes steps.',
)


class RemainingLife(Regress):
    """Its output is from 0 to the cap, with a band that the fleet's held-out units calibrate."""

    gives = Trait.VALUES
    section = used_section = "life"
    architecture = "wear"
    implied = {"optimiser.l2": 0.003, "release.every": 60}
    reads_rows = has_band = True

    def __init__(self, settings: LifeSettings = _USUAL) -> None:
        self._settings, self._cap = settings, settings.cap or 1.0

    def configured(self, job: Job) -> Task:
        return RemainingLife(job.life)

    def conflicts(self, job: Job) -> Iterator[Conflict]:
        yield (
            job.life.cap is None,
            'the task "life" needs life.cap',
            "Set it to about how long before a failure the sensors first show wear.",
        )
        yield job.train.warm_start, *_CENSORED

    def needs(self, job: Job) -> Iterator[Need]:
        yield from super().needs(job)
        yield Need(Trait.UPDATES, *_CENSORED)

    def example_spec(self, data: Data) -> ExampleSpec:
        return ExampleSpec(data, "event", hold_out="unit", life=self._settings)

    def numeric_targets(self, data: Data) -> list[str | None]:
        return [None]

    def stated_targets(self, job: Job) -> list[tuple[float, float] | None]:
        return [(2 * self._cap / 3, self._cap / 3)]

    def summarise(self, summary: Summary, windows: Windows, data: Data) -> Summary:
        assert windows.targets is not None
        exact = windows.targets[self.is_known(windows.targets)]
        mean = float(exact.mean()) if len(exact) else self._cap
        return replace(summary, target_mean=(mean,), target_std=(self._cap / 3,))

    def objective(self, model: ModelParts) -> Objective:
        job, profile, cap, targets = model.job, model.profile, self._cap, model.targets(1)
        y = fitted(job, model.network(model.normalised, 1), "remaining life", 1)
        with scope("output"):
            life = y if model.in_target_units else y * profile.target_scale + profile.target_mean
            values = op("Clip", life, 0, cap)
            # It is least sure where wear has only begun to show, and sure at either end.
            share = values / cap
            middle = share * share * op("Sqrt", op("Relu", 1 - share))
            spread = (middle * 0.45 + share * 0.04 + 0.025) * cap
            quantiles = band.quantiles_around(values, spread, len(self._settings.quantiles))
        with scope("loss"):
            error = (life - op("Abs", targets)) / profile.target_scale
            at_least = ops.cast(op("Less", targets, 0)) + ops.cast(
                op("GreaterOrEqual", targets, cap)
            )
            loss = losses.error_loss(job.model.loss or "mse", error - at_least * op("Relu", error))
        outputs = {
            "values": values,
            band.QUANTILES: op("Clip", quantiles, 0, cap),
            band.SPREAD: spread,
        }
        metadata = band.normal_band(self._settings.quantiles)
        return Objective([model.windows, targets], outputs, loss, metadata)

    def errors(self, outputs: Array, targets: Array) -> Array:
        errors = super().errors(outputs, np.abs(targets))
        return np.where(targets < 0, np.minimum(errors, 0), errors)

    def is_known(self, targets: Array) -> Array:
        return np.asarray(targets[:, 0] >= 0)

    def loss(self, outputs: Array, targets: Array, profile: Profile) -> Array:
        return (self.errors(outputs, targets)[:, 0] / profile.target_scale[0]) ** 2

    def sketched(self, model: Predictor, examples: Examples) -> Array | None:
        assert examples.targets is not None
        known = examples.indices[self.is_known(examples.targets[examples.indices])]
        exact = Examples(examples.windows, known, examples.targets)
        errors = band.errors_in_spreads(model, exact) if len(known) else None
        return None if errors is None else band.for_sketch(errors)

    def release_metadata(self, scores: Sequence[DeviceScore], job: Job) -> dict[str, str]:
        return band.fleet_band(scores, self._settings.quantiles)

    def metrics(self, test: ScoredSet, outputs: Array) -> Metrics:
        """Of the windows whose life is known."""
        if not (known := self.is_known(test.targets)).any():
            return {}
        pairs = [(m, x.subset(self.is_known(np.asarray(x.targets)))) for m, x in test.pairs]
        exact = ScoredSet(test.data, [each for each in pairs if len(each[1])])
        covered = band.coverage(exact, self._settings.quantiles)
        return super().metrics(exact, outputs[known]) | covered | {"censored": int((~known).sum())}

    def caveats(self, data: Data, metrics: Metrics) -> list[str]:
        if metrics and "rmse" not in metrics:
            return ["there is no RMSE, as none of the scored units has failed"]
        return super().caveats(data, metrics)

    def describe(self, model: Predictor, data: Data, windows: Array) -> list[Prediction]:
        unit = self._settings.unit
        named: Prediction = {"target": f"remaining life ({unit})" if unit else "remaining life"}
        found = band.with_band(model.named_outputs(windows), self._settings.quantiles)
        return [each | named for each in found]
