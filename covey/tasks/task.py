"""What every task provides: its targets, head, loss, baseline, metrics and prediction fields.

A task that predicts numbers or scores overrides little. The methods are in the order in which a
job uses them.
"""

import abc
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
from msgspec.structs import replace

from covey.data import Windows
from covey.data.rows import ExampleSpec
from covey.graph.objective import Network, Objective
from covey.graph.tensor import BATCH, Tensor, placeholder
from covey.job import Job
from covey.job.data import Data
from covey.job.traits import Need, TableRow, Trait
from covey.predictor import Predictor, outputs_for
from covey.profile import Profile, Summary
from covey.revision import Revision
from covey.sources import source_of
from covey.sources.features import through_trunk
from covey.wire.answers import DeviceScore

MAX_LOSS = 100.0
"""Losses at the gate are in normalised units and bounded, so no absurd window outvotes a fleet."""
HIGHER, LOWER = 1, -1

Array = np.ndarray
Metrics = dict[str, float]
Prediction = dict[str, str | float | bool | list[float] | list[None] | dict[str, float] | None]


@dataclass(frozen=True)
class Examples:
    """The windows that a model can learn from, or be scored on."""

    windows: Windows
    indices: Array
    targets: Array | None
    """For every window, in the model's terms."""


@dataclass(frozen=True)
class ModelParts:
    """What a task builds its head and loss around."""

    job: Job
    profile: Profile
    network: Network
    windows: Tensor
    """The model's input, in sensor units."""
    in_target_units: bool = False
    """The network gives a target's value itself, which must be neither scaled nor shifted."""

    @staticmethod
    def targets(count: int) -> Tensor:
        """The training step's input for so many numeric targets."""
        return placeholder("targets", [BATCH, count])

    @cached_property
    def normalised(self) -> Tensor:
        """What the architecture reads: the source's front end of the standardised windows."""
        return source_of(self.job.data).front_end(self.windows, self.job, self.profile)

    @property
    def units(self) -> Profile:
        """The profile by which the windows were normalised."""
        if self.job.model.standardises:
            return self.profile
        channels = len(self.profile.mean)
        return replace(self.profile, mean=(0.0,) * channels, scale=(1.0,) * channels)


@dataclass(frozen=True)
class ScoredSet:
    """Some devices' windows, each with the exported model that scores them."""

    data: Data
    pairs: Sequence[tuple[Predictor, Windows]]
    unscored_normal: int = 0
    """So many more windows are taken to give false alarms at the scored ones' rate."""

    @property
    def profile(self) -> Profile:
        return self.pairs[0][0].profile

    def each(self, function: Callable[[Predictor, np.ndarray], np.ndarray]) -> np.ndarray:
        return np.concatenate(
            [
                outputs_for(partial(function, model), part, np.arange(len(part)))
                for model, part in self.pairs
            ]
        )

    @property
    def targets(self) -> np.ndarray:
        """NaN where a window has none."""
        return np.concatenate(
            [
                np.full((len(p), 1), np.nan) if p.targets is None else p.targets
                for _, p in self.pairs
            ]
        )


class Task(TableRow, abc.ABC):
    """A row of the task table. It has no state but a job's settings."""

    used_section = ""
    """Its `section` again, if it takes that to use an exported model."""
    algorithm = ""
    """The one algorithm that can learn it, if `train.method` has no say."""
    architecture = ""
    """The zoo's default for it. Empty if it has none to choose."""
    losses: tuple[str, ...] = ("mse", "mae", "huber")
    least_window = 1
    predicts_channels = False
    """Its target may be one of the model's own inputs."""
    precedes_labels = False
    """A later job will learn from the labels that this one ignores."""
    reads_rows = False
    """It makes no sense of sound or images."""
    has_range = True
    """A device whose readings are far from the fleet's has a broken sensor."""
    least_debounce = 1
    reads_neighbours = False
    """Its model can take the readings of a device's neighbours."""
    has_band = False
    """It gives quantiles, which devices calibrate with the whole model."""
    has_threshold = False
    """Its output is a score, and a release carries the level above which that is an alarm."""

    baseline_name: str
    lead = 0.0
    """How far under the baseline's loss a first release must be, as a share of it."""
    ranking: Mapping[str, int]
    """The metrics by which a sweep may rank it, the usual one first, and which way is better."""
    curve = "loss"
    """The metric that a rehearsal plots."""

    def defaults(self, table: Mapping[str, Any]) -> dict[str, object]:
        """Keys of `[model]` and `[data]` that follow from the others in a job's file."""
        return {}

    def configured(self, job: Job) -> "Task":
        """The row, with the settings of its section."""
        return self

    def needs(self, job: Job) -> Iterator[Need]:
        if self.reads_rows:
            reason = 'the task "{task}" is for tables of readings'
            yield Need(Trait.ROWS, reason, 'Choose "classify", "regress" or "anomaly".')

    # Targets.

    @abc.abstractmethod
    def example_spec(self, data: Data) -> ExampleSpec:
        """How a device finds each window's target, and which windows it holds out."""

    def numeric_targets(self, data: Data) -> list[str | None]:
        """The column that each describes, or None if no column of the logs does."""
        return []

    def stated_targets(self, job: Job) -> list[tuple[float, float] | None]:
        """Each numeric target's mean and deviation, where `privacy.normalisation` gives them."""
        return [job.privacy.normalisation.get(n or "") for n in self.numeric_targets(job.data)]

    def summarise(self, summary: Summary, windows: Windows, data: Data) -> Summary:
        """What a device says of its training windows before round 1."""
        return summary

    def examples(self, windows: Windows, profile: Profile) -> Examples:
        """Raises `CoveyError` if none of the windows is of use."""
        return Examples(windows, np.arange(len(windows)), None)

    def inputs(self, windows: Windows) -> Windows:
        """The windows, with any further channels that the model reads: see `covey.plan.feed`."""
        return windows

    # Head and training loss.

    def architecture_for(self, data: Data) -> str:
        return self.architecture

    @abc.abstractmethod
    def objective(self, model: ModelParts) -> Objective:
        """The released outputs, the loss that training minimises, and any metadata."""

    # The gate.

    @abc.abstractmethod
    def loss(self, outputs: Array, targets: Array, profile: Profile) -> Array:
        """One for each window."""

    @abc.abstractmethod
    def baseline(self, windows: Array, data: Data, profile: Profile) -> Array:
        """The outputs of a model that has learned nothing."""

    def baselines(self, data: Data, profile: Profile) -> Mapping[str, Callable[[Array], Array]]:
        """By the prefix of their metrics. A model is held to the best of them."""
        return {"mean_": partial(self.baseline, data=data, profile=profile)}

    def residuals(self, windows: Array, targets: Array, data: Data, profile: Profile) -> Array:
        """What the architecture should give, in a task that predicts values."""
        return (targets - self.baseline(windows, data, profile)) / profile.target_scale

    def errors(self, outputs: Array, targets: Array) -> Array:
        """Of predicted values, as [windows, targets] in their own units."""
        return outputs.reshape(len(outputs), -1).astype(np.float64) - targets

    def is_known(self, targets: Array) -> Array:
        """Which windows' targets are exact, and not only bounds."""
        return np.ones(len(targets), bool)

    def losses_on(self, examples: Examples, outputs: Array, profile: Profile) -> Array:
        targets, indices = examples.targets, examples.indices
        truth = np.zeros(len(indices), np.int64) if targets is None else targets[indices]
        return self.bounded_loss(outputs, truth, profile)

    def bounded_loss(self, outputs: Array, targets: Array, profile: Profile) -> Array:
        with np.errstate(over="ignore", invalid="ignore"):
            losses = self.loss(outputs.astype(np.float64), targets, profile)
        return np.nan_to_num(losses, nan=MAX_LOSS).clip(0, MAX_LOSS)

    def sketched(self, model: Predictor, examples: Examples) -> Array | None:
        """A positive number for each held-out window, from which `release_metadata` is made."""
        return None

    def release_metadata(self, scores: Sequence[DeviceScore], job: Job) -> dict[str, str]:
        """What the devices' scores add to a release's file."""
        return {}

    def release_warning(self, scores: Sequence[DeviceScore], job: Job) -> str:
        """Why the operator should doubt that metadata."""
        return ""

    def calibrates_on_device(self, job: Job) -> bool:
        """Whether each device gives a release metadata of its own."""
        return False

    def has_device_units(self, job: Job) -> bool:
        """Whether each device also moves its readings to the fleet's mean and spread."""
        return False

    def device_metadata(
        self, model: Predictor, held_out: Examples, seen: Examples
    ) -> dict[str, str]:
        """From windows that the device holds out, and some that it has trained on."""
        return {}

    # An exported model.

    @abc.abstractmethod
    def metrics(self, test: ScoredSet, outputs: Array) -> Metrics:
        """In the units that people quote, beside a model's that has learned nothing."""

    def caveats(self, data: Data, metrics: Metrics) -> list[str]:
        """What a reader of the metrics could miss."""
        return []

    @abc.abstractmethod
    def predictions(self, model: Predictor, data: Data, outputs: Array) -> list[Prediction]:
        """The named fields of each window's prediction."""

    def describe(self, model: Predictor, data: Data, windows: Array) -> list[Prediction]:
        """The same, for a task that needs more than the first output."""
        return self.predictions(model, data, model(windows))


def examples_for(task: Task, windows: Windows, revision: Revision) -> Examples:
    """As the revision's own graph takes them."""
    found = task.examples(windows, revision.profile)
    return Examples(through_trunk(task.inputs(windows), revision), found.indices, found.targets)


def short(value: float) -> float:
    return float(f"{value:.7g}") + 0.0  # All the digits that float32 has, and no −0.


def distance_from_mean(windows: Array, profile: Profile) -> Array:
    """The mean squared error of taking every reading to be its channel's mean."""
    return (((windows - np.array(profile.mean)) / np.array(profile.scale)) ** 2).mean((1, 2))
