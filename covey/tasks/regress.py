"""Regression: each window gets the number that its last row has in the target column."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from covey.data import Windows
from covey.data.rows import ExampleSpec
from covey.graph import losses
from covey.graph.objective import Objective, fitted
from covey.graph.tensor import Tensor, constant, scope
from covey.job.data import Data
from covey.job.traits import Trait
from covey.predictor import Predictor
from covey.profile import Profile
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
    short,
)


class Regress(Task):
    """Its outputs are values in the target's units."""

    gives = Trait.VALUES | Trait.LABELS
    architecture = "trend"
    baseline_name, lead = "the fleet's mean", 0.1
    ranking, curve = {"rmse": LOWER, "mae": LOWER, "skill": HIGHER}, "rmse"

    def example_spec(self, data: Data) -> ExampleSpec:
        # A target often follows a recording's age, as remaining life does: the files' tails must
        # not all be held out.
        return ExampleSpec(data, "number", hold_out="all")

    def numeric_targets(self, data: Data) -> list[str | None]:
        return [data.target]

    def examples(self, windows: Windows, profile: Profile) -> Examples:
        return Examples(windows, np.arange(len(windows)), windows.targets)

    def objective(self, model: ModelParts) -> Objective:
        job, profile = model.job, model.profile
        count = len(profile.target_mean)
        further, read = self._reads(model)
        y = fitted(job, model.network(read, count), "target", count)
        targets = model.targets(count)
        with scope("output"):
            base = self._baseline_graph(model)
            values = y if model.in_target_units else y * profile.target_scale + base
        with scope("loss"):
            y = (y - base) / profile.target_scale if model.in_target_units else y
            error = y - (targets - base) / profile.target_scale
            loss = losses.error_loss(job.model.loss or "mse", error)
        given = [model.windows, *further]
        return Objective([*given, targets], {"values": values}, loss, released_inputs=len(given))

    def _reads(self, model: ModelParts) -> tuple[list[Tensor], Tensor]:
        """The further inputs, and the sequence that the architecture reads."""
        return [], model.normalised

    def _baseline_graph(self, model: ModelParts) -> Tensor:
        """The network predicts the difference from the baseline, so it starts level with that."""
        return constant(model.profile.target_mean)

    def loss(self, outputs: Array, targets: Array, profile: Profile) -> Array:
        return (((outputs - targets) / np.array(profile.target_scale)) ** 2).mean(1)

    def baseline(self, windows: Array, data: Data, profile: Profile) -> Array:
        return np.tile(profile.target_mean, (len(windows), 1))

    def metrics(self, test: ScoredSet, outputs: Array) -> Metrics:
        truth = test.targets.astype(np.float64)
        ours, metrics, skills = self.errors(outputs, truth), Metrics(), []
        for prefix, baseline in self.baselines(test.data, test.profile).items():
            theirs = self.errors(test.each(partial(_without_model, baseline)), truth)
            metrics |= _errors(theirs, prefix)
            # Channel by channel, or the one with the largest unit would be all that counts.
            squares = np.square([ours, theirs]).reshape(2, -1, self._channels(test.data, ours))
            spreads = np.sqrt(squares.mean(1))
            ratios = np.divide(*spreads[:, spreads[1] > 0])
            skills.append(float(1 - ratios.mean()) if len(ratios) else math.nan)
        return _errors(ours) | metrics | {"skill": min(skills)}

    def _channels(self, data: Data, errors: Array) -> int:
        return int(errors.shape[1])

    def caveats(self, data: Data, metrics: Metrics) -> list[str]:
        rival = "persistence" if "persistence_rmse" in metrics else "the fleet's mean"
        return [f"the model does not beat {rival}"] if metrics.get("skill", 1) <= 0 else []

    def predictions(self, model: Predictor, data: Data, outputs: Array) -> list[Prediction]:
        return [{"prediction": short(value)} for (value,) in outputs]


def _without_model(baseline: Callable[[Array], Array], _: Predictor, windows: Array) -> Array:
    return baseline(windows)


def _errors(errors: np.ndarray, prefix: str = "") -> Metrics:
    return {
        f"{prefix}rmse": float(np.sqrt((errors**2).mean())),
        f"{prefix}mae": float(np.abs(errors).mean()),
    }
