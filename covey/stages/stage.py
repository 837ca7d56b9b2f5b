"""What every stage provides: a row of the table, a device half and an aggregator half."""

import abc
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from covey.algorithms import kind_of
from covey.algorithms.algorithm import Change, MeanUpdate
from covey.codec import Vector
from covey.job import Job
from covey.job.traits import TableRow, Trait
from covey.operator_log import OperatorLog
from covey.privacy.budget import Entropy
from covey.privacy.profiling import ProfileSurvey
from covey.privacy.projection import UpdateSum
from covey.revision import RevisionStore
from covey.sampling import Member
from covey.stages.allowance import LEAST_SCORERS, Outlook
from covey.stages.rules import Agreement
from covey.state.records import Records
from covey.wire.answers import Answer, DeviceScore, Findings, Scores, Update
from covey.wire.cost import Allowance
from covey.wire.envelope import Ed25519, Signer
from covey.wire.instructions import DataInstruction, Instruction, Query, Train


@dataclass(frozen=True)
class EncodedUpdate:
    """A device's change as it will be sent, and what the device must keep."""

    payload: bytes
    residual: Vector
    """What the payload leaves out."""
    examples: int
    loss: float
    clipped: bool = False
    sent: Vector | None = None
    """What the payload stands for, if the device can't decode it."""


class DeviceHalf:
    """What a device does to its answers. A method raises `CoveyError` to decline."""

    def __init__(
        self,
        records: Records,
        revisions: RevisionStore,
        signer: Signer,
        fleet: str,
        least_group: int,
    ) -> None:
        """`least_group` is the smallest masked sum that the owner requires; 0 for none."""
        self._records, self._revisions = records, revisions
        self._signer, self._fleet, self._least_group = signer, fleet, least_group

    def encode(self, round: Train, change: Change, job: Job) -> EncodedUpdate:
        """`change` has the device's residual in it."""
        raise NotImplementedError


class Exchange:
    """How a question is put to some devices. This one asks once, and hears each answer apart.

    A subclass may take several steps, each with an instruction and answers of its own.
    """

    def __init__(self, subject: DataInstruction) -> None:
        self.subject = subject
        """What it is there to ask."""
        self.instruction: Instruction = subject
        """The current step's."""

    @property
    def has_steps(self) -> bool:
        return False

    @property
    def goes_on(self) -> bool:
        """Whether a device that has answered will be asked more."""
        return False

    @property
    def needs_data(self) -> bool:
        """Whether only a device that is fit to work can answer this step."""
        return True

    def instruction_for(self, address: str) -> Instruction:
        return self.instruction

    def reply_for(self, address: str) -> bytes | None:
        """What goes with the instruction, and may be large."""
        return None

    def quorum(self, share: float, chosen: int) -> float:
        """The share of its devices that this step waits for, given the subject's."""
        return share

    def fault_in(self, member: Member, answer: Answer) -> str:
        """With steps: why an answer does not fit the current one."""
        raise NotImplementedError

    def step(self, answers: Iterable[tuple[Member, Answer]], count: int) -> bool:
        """With steps: end the current one, which has `count` answers. True if another follows.

        Raises `CoveyError` if the exchange must be given up.
        """
        raise NotImplementedError

    def contributors(self) -> list[str] | None:
        """The addresses of those whose data is in the result, if not all who have answered."""
        return None

    def on_merged(self) -> None:
        """Its round has moved the weights."""

    def close(self) -> None:
        """Forget whatever it has stored."""


class Answered(Protocol):
    """An exchange with its useful answers: a poll, as a stage sees it."""

    exchange: Exchange

    def answers(self) -> Iterator[tuple[Member, Answer]]: ...

    def contributors(self) -> Sequence[Member]: ...


@dataclass(frozen=True)
class Doubt:
    """What a merge found out about one device's update."""

    address: str
    capped: bool
    outsized: bool
    agreement: Agreement | None


@dataclass(frozen=True)
class MergedRound:
    """A round's mean update, and what came of each device's."""

    mean: MeanUpdate
    doubts: Sequence[Doubt] = ()


@dataclass(frozen=True)
class GateVerdict:
    """What the gate makes of a candidate."""

    objection: str
    """Empty if it may ship."""
    metadata: dict[str, str] = field(default_factory=dict)
    """What the scores add to its file."""


class NoMoreRoundsError(Exception):
    """A stage can allow no further round, for the reason given."""


@dataclass(frozen=True)
class StageSetup:
    """What the aggregator's halves are handed, besides the job."""

    records: Records
    log: OperatorLog
    revisions: RevisionStore
    members: Mapping[str, Member]
    """By address."""
    enrolled: Sized
    fleet: str
    new_id: Callable[[], int]
    """For an instruction."""
    entropy: Entropy
    scheme: Ed25519


class ServerHalf(abc.ABC):
    """What the aggregator does with answers. The defaults are those of a job with no privacy."""

    hides = Trait.NONE
    least_devices = 1
    """The fewest whose answers are of any use."""
    gets_summaries = True
    """Whether devices send the summary of their data in the clear."""
    merges_empty_rounds = False

    def __init__(self, job: Job, setup: StageSetup) -> None:
        self._job, self._setup = job, setup

    # Asking.

    def can_ask(self, count: int) -> bool:
        """Whether so many devices fit in one exchange."""
        return True

    def open(self, name: str, subject: DataInstruction) -> Exchange:
        return Exchange(subject)

    def resume(self, name: str, instruction: Instruction) -> Exchange:
        """After a restart, from the current step's instruction."""
        assert isinstance(instruction, DataInstruction)
        return Exchange(instruction)

    # Rounds.

    def most_rounds(self) -> int | None:
        return None

    def choose(self, free: Sequence[Member], turn: int) -> list[str] | None:
        """A round's devices; None leaves the choice to `train.selection`."""
        return None

    @abc.abstractmethod
    def allowance(self, outlook: Outlook, first: Allowance | None) -> Allowance:
        """The bytes of the next round's updates and step. `first` is the first round's."""

    def prepare(self, round: Train) -> Train:
        return round

    def take_update(self, round: Train, member: Member, update: Update) -> str:
        """It has just come. Returns why it must not be merged, if it must not."""
        raise NotImplementedError

    @abc.abstractmethod
    def merge(self, polls: Sequence[Answered], rounds_done: int) -> MergedRound:
        """Raises `CoveyError` if the updates can't be used."""

    def add_up(self, poll: Answered) -> UpdateSum:
        """For a stage that may use only the updates' sum."""
        raise NotImplementedError

    # Queries and the profile.

    def sums(self, poll: Answered) -> Iterator[np.ndarray]:
        """Each device's numbers, or only their total."""
        return (numbers for _, numbers in read_findings(poll, self._setup.revisions))

    def survey(self) -> ProfileSurvey:
        """For a job whose profile may come only from sums."""
        return ProfileSurvey(self._job, self._setup.records, self._setup.log)

    # The gate.

    def scorer_count(self, available: int) -> int:
        """How many devices score a candidate."""
        return max(self._job.train.devices_per_round, LEAST_SCORERS)

    def scores(self, poll: Answered) -> list[DeviceScore]:
        """Raises `CoveyError` if they can't be used."""
        answers = poll.answers()
        return [DeviceScore(m.tags, s, m.device_count) for m, s in answers if isinstance(s, Scores)]

    def verdict(self, scores: Sequence[DeviceScore], round: int) -> GateVerdict | None:
        """None leaves the judgement to the gate's own rules."""
        return None

    def release_metadata(self) -> dict[str, str]:
        return {}


def read_findings(poll: Answered, revisions: RevisionStore) -> Iterator[tuple[Member, np.ndarray]]:
    query = poll.exchange.subject
    assert isinstance(query, Query)
    kind, revision = kind_of(query), revisions[query.revision]
    for member, answer in poll.answers():
        assert isinstance(answer, Findings) and isinstance(answer.payload, bytes)
        yield member, kind.read(answer.payload, query, revision)


class Stage(TableRow, abc.ABC):
    """A row of the stage table."""

    key: str
    """The key that turns it on."""
    server: type[ServerHalf]

    @abc.abstractmethod
    def is_on(self, job: Job) -> bool: ...
