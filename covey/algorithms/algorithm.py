"""What every algorithm provides. `local` runs on a device, and `apply` on the aggregator.

Between the two, the stages carry the answers, and an algorithm does not know which are on.
"""

import abc
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from covey.algorithms.class_means import PackedMeans
from covey.algorithms.training import LocalTraining
from covey.codec import Codec, Vector
from covey.errors import CoveyError
from covey.job import Job
from covey.job.traits import Conflict, TableRow, Trait
from covey.queries.kind import Sums
from covey.revision import Revision
from covey.wire.instructions import Query, Train


@dataclass(frozen=True)
class Change:
    """What a device's training did to the weights."""

    delta: Vector
    examples: int
    loss: float
    memory: bytes = b""
    """Comes back in the device's next `LocalTraining`."""
    class_means: PackedMeans = field(default_factory=PackedMeans)
    for_neighbours: bytes | None = None


@dataclass(frozen=True)
class Interim:
    """What a device says within a round or a gate, before its answer. The aggregator replies."""

    payload: bytes
    memory: bytes
    """Comes back with the reply."""


@dataclass(frozen=True)
class MeanUpdate:
    """A round's updates, merged into one."""

    delta: Vector
    loss: float | None
    examples: int = 0


class RoundAnswers(Protocol):
    """A round's answers, with the stages undone."""

    def mean(self) -> MeanUpdate: ...

    def sums(self) -> Iterator[np.ndarray]:
        """Each device's numbers, or only their total."""

    def contributions(self) -> "Contributions":
        """The same, with the earlier answers of other devices if the algorithm keeps those."""


Contributions = Mapping[str, Callable[[], np.ndarray]]
"""By a device's address: a function that reads its numbers."""
Recall = Callable[[str], Vector | None]
"""Reads an entry of `ServerState.memory`."""


@dataclass(frozen=True)
class ServerState:
    """What the aggregator has when a round closes."""

    job: Job
    revision: Revision
    codec: Codec
    weights: Vector
    step_bytes: int
    """What the round's step may cost."""
    memory: Mapping[str, Vector]
    """What earlier steps left. It is emptied when training is reset."""
    devices: int = 1
    """How many will be sent the weights."""
    has_site_progress: bool = False
    """Some updates are of many rounds, which a site ran by itself."""
    base: Vector | None = None
    """If given, the step is a *difference*: it leads from these weights, not from `weights`."""


@dataclass(frozen=True)
class Step:
    """How the weights move: a payload of the codec, which every device applies alike."""

    payload: bytes
    loss: float | None
    memory: Mapping[str, Vector] = field(default_factory=dict)
    """The entries of `ServerState.memory` that have changed."""
    remark: str = ""
    """For the operator's log."""
    warning: str = ""
    """It stands in `covey status` until the next step."""
    private: bool = False
    """The weights show one device's own readings, so no other may ever have them."""
    left_out: Mapping[str, str] = field(default_factory=dict)
    """Why, by the address of each device whose contribution was not used."""
    final: bool = True
    """If not, only the memory has changed, and the round goes on with another question."""


class Algorithm(TableRow, abc.ABC):
    """A row of the algorithm table. It has no state."""

    title: str
    """Its name in the field."""
    device_keys: tuple[str, ...] = ()
    """The keys that its device half reads, beyond those that every device is told."""
    keeps_answers = False
    """An answer holds until the device's data changes, so a round asks only those whose has."""
    chosen_by = ""
    """With a `section`: what a job file says to choose it."""
    talks = False
    """It has messages of its own, besides a round's instruction and its answer."""

    def is_asked_for(self, table: Mapping[str, Any]) -> bool:
        """Whether a job file's other keys choose it."""
        return False

    def has_own_model(self, job: Job) -> bool:
        """Whether a device has weights of its own, which it serves if they beat the release."""
        return False

    @abc.abstractmethod
    def instruct(self, round: Train, job: Job, revision: Revision, recall: Recall) -> Train | Query:
        """What the round's devices are told to do."""

    @abc.abstractmethod
    def apply(self, state: ServerState, answers: RoundAnswers) -> Step:
        """Raises `CoveyError` if the answers lead nowhere. The round is then tried again."""


class UpdateAlgorithm(Algorithm):
    """Devices answer with a change to the weights, which the stages may compress and clip."""

    gives = Trait.UPDATES | Trait.BOUNDED

    def instruct(self, round: Train, job: Job, revision: Revision, recall: Recall) -> Train:
        return round

    @abc.abstractmethod
    def local(self, training: LocalTraining) -> Change | Interim: ...


class SumAlgorithm(Algorithm, Sums):
    """Devices answer with numbers that add up, and the weights are solved from those."""

    kind: str
    """Of its rounds' queries."""

    def screen(self, contributions: Contributions, revision: Revision, job: Job) -> dict[str, str]:
        """Why any of them must be left out."""
        return {}


def no_solution() -> CoveyError:
    return CoveyError("the devices' sums have no finite solution", "Look for absurd readings.")


def takes_no_steps(job: Job) -> Conflict:
    return (
        job.train.steps or job.train.epochs or job.optimiser.proximal,
        f'train.method = "{job.train.method}" takes no local steps',
        'Remove train.steps, train.epochs and optimiser.proximal, or set train.method = "local".',
    )
