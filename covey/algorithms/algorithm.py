"""What every algorithm provides. `local` runs on a device, and `apply` on the aggregator.

Between the two, the stages carry the answers, and an algorithm does not know which are on.
"""

import abc
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
from msgspec.structs import replace

from covey.algorithms.training import LocalTraining
from covey.codec import Codec, Vector, to_bytes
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


class Algorithm(TableRow, abc.ABC):
    """A row of the algorithm table. It has no state."""

    title: str
    """Its name in the field."""
    device_keys: tuple[str, ...] = ()
    """The keys of `[aggregate]` that its device half reads."""

    @abc.abstractmethod
    def instruct(self, round: Train, job: Job, revision: Revision) -> Train | Query:
        """What the round's devices are told to do."""

    @abc.abstractmethod
    def apply(self, state: ServerState, answers: RoundAnswers) -> Step:
        """Raises `CoveyError` if the answers lead nowhere. The round is then tried again."""


class UpdateAlgorithm(Algorithm):
    """Devices answer with a change to the weights, which the stages may compress and clip."""

    gives = Trait.UPDATES

    def instruct(self, round: Train, job: Job, revision: Revision) -> Train:
        return round

    @abc.abstractmethod
    def local(self, training: LocalTraining) -> Change: ...


@dataclass(frozen=True)
class Solution:
    """The weights that a round's sums call for."""

    weights: Vector
    loss: float
    remark: str = ""
    warning: str = ""
    private: bool = False


class SumAlgorithm(Algorithm, Sums):
    """Devices answer with numbers that add up, and the weights are solved from those."""

    kind: str
    """Of its rounds' queries."""

    def apply(self, state: ServerState, answers: RoundAnswers) -> Step:
        with np.errstate(all="ignore"):
            solution = self.solve(state, answers.sums())
            change = solution.weights - state.weights
        if not np.isfinite(change).all():
            raise CoveyError(
                "the devices' sums have no finite solution", "Look for absurd readings."
            )
        return Step(
            to_bytes(change), solution.loss, {}, solution.remark, solution.warning, solution.private
        )

    def instruct(self, round: Train, job: Job, revision: Revision) -> Query:
        query = Query(round.id, self.kind, 0, round.weights, (float(job.model.normalise),))
        return self.with_room(replace(query, revision=round.revision), revision)

    @abc.abstractmethod
    def solve(self, state: ServerState, sums: Iterable[np.ndarray]) -> Solution:
        """The aggregator's half. Its result is broadcast without loss."""


def takes_no_steps(job: Job) -> Conflict:
    return (
        job.train.steps or job.train.epochs or job.optimiser.proximal,
        f'train.method = "{job.train.method}" takes no local steps',
        "Remove train.steps, train.epochs and optimiser.proximal.",
    )
