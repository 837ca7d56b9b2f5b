"""The aggregator's side of one masked sum: four steps in turn, which end with only the total."""

import math
import random
from collections.abc import Iterable

import msgspec
from msgspec.structs import replace

from covey.algorithms import kind_of
from covey.errors import CoveyError
from covey.job import Job
from covey.privacy import projection, protocol, surveys
from covey.privacy.graph import Graph, graph_for
from covey.privacy.ledger import LAST_GRAPH
from covey.privacy.masks import MaskedVector, Shape
from covey.privacy.scores import count_of_numbers
from covey.privacy.shamir import SECRET_BYTES
from covey.queries.kind import Sums
from covey.revision import RevisionStore
from covey.sampling import Member, by_name
from covey.stages.stage import Exchange, StageSetup
from covey.wire.answers import Answer, Decline, Keys, PayloadAnswer, Shares, Update
from covey.wire.instructions import (
    Advertise,
    DataInstruction,
    Instruction,
    Mask,
    Neighbour,
    Query,
    Score,
    Share,
    Train,
    Unmask,
)

USUAL_LENGTH = "privacy/length"
"""Of the last round's weighted updates, for each unit of its learning rate."""
_FIRST_LENGTH = 3.0  # Too low a guess only evens out the weights; too high would round to nothing.


class _State(msgspec.Struct):
    subject: DataInstruction
    number: int
    """The id of its first step."""
    ring: list[str] = []
    graph: Graph = Graph(0, 0, 0)
    keys: list[Keys] = []
    boxes: dict[int, tuple[bytes, ...]] = {}
    """By the sender's place on the ring."""
    arrived: set[int] = set()
    masked: bytes = b""
    """The sum of the vectors that arrived."""


def shape_of(instruction: DataInstruction, group: int, job: Job, revisions: RevisionStore) -> Shape:
    """Of a masked answer. Both sides work it out alike."""
    if isinstance(instruction, Query) and instruction.kind in surveys.SURVEYS:
        return Shape(surveys.size_of(instruction))
    if isinstance(instruction, Train):
        return projection.shape_for(instruction, revisions.codec, group)
    revision = revisions[instruction.revision]
    if isinstance(instruction, Score):
        return Shape(count_of_numbers(job, revision.profile))
    if not isinstance(kind := kind_of(instruction), Sums):
        raise CoveyError(f'the query "{instruction.kind}" is not a sum, so it can\'t be masked')
    return Shape(kind.size(instruction, revision), word_bytes=kind.masked_bytes)


class MaskedSum(Exchange):
    """Its state is stored after each step, so it goes on after a restart."""

    @property
    def has_steps(self) -> bool:
        return True

    def __init__(self, name: str, instruction: Instruction, job: Job, setup: StageSetup) -> None:
        self._key, self._job, self._setup = f"sum/{name}", job, setup
        self._state = setup.records.need(self._key, _State)
        super().__init__(self._state.subject)
        self.total: MaskedVector | None = None
        self._enter(instruction)

    @classmethod
    def begin(cls, name: str, subject: DataInstruction, job: Job, setup: StageSetup) -> "MaskedSum":
        first = Advertise(setup.new_id())
        setup.records.put(f"sum/{name}", _State(subject, first.id))
        return cls(name, first, job, setup)

    def _enter(self, instruction: Instruction) -> None:
        self.instruction, self.subject = instruction, self._state.subject
        self._tailored: dict[str, Instruction] = {}
        self._places = {address: place for place, address in enumerate(self._state.ring)}

    @property
    def goes_on(self) -> bool:
        return not isinstance(self.instruction, Unmask)

    @property
    def needs_data(self) -> bool:
        """A device that is resting can still help to unmask the sum that it is in."""
        return self.goes_on

    def quorum(self, share: float, chosen: int) -> float:
        least = self._job.privacy.min_group / max(chosen, 1)
        return max(share, least) if isinstance(self.instruction, DataInstruction) else 1.0

    def instruction_for(self, address: str) -> Instruction:
        if isinstance(self.instruction, Advertise):
            return self.instruction
        if address not in self._tailored:
            self._tailored[address] = self._tailor(self._places[address])
        return self._tailored[address]

    def _tailor(self, place: int) -> Instruction:
        step, state, members = self.instruction, self._state, self._setup.members
        around = state.graph.neighbours(place)
        if isinstance(step, Share):
            cards = (_card(members[state.ring[n]], state.keys[n]) for n in around)
            return replace(step, neighbours=tuple(cards))
        if isinstance(step, Unmask):
            return replace(step, arrived=tuple(n in state.arrived for n in around))
        assert isinstance(step, DataInstruction) and step.mask is not None
        slot = state.graph.slot
        boxes = (state.boxes[n][slot(n, place)] if n in state.boxes else b"" for n in around)
        return replace(step, mask=replace(step.mask, boxes=tuple(boxes)))

    def fault_in(self, member: Member, answer: Answer) -> str:
        """Nothing can be checked but an answer's kind, its size and its signatures."""
        step, degree = self.instruction, self._state.graph.degree
        self._tailored.pop(member.address, None)
        if isinstance(step, Advertise) and isinstance(answer, Keys):
            sound = protocol.is_sound(
                _card(member, answer), self._setup.fleet, step.id, self._setup.scheme
            )
        elif isinstance(step, Share | Unmask) and isinstance(answer, Shares):
            sizes = {protocol.BOX_BYTES} if isinstance(step, Share) else {0, SECRET_BYTES}
            sound = len(answer.pieces) == degree and set(map(len, answer.pieces)) <= sizes
        elif isinstance(step, DataInstruction) and step.mask and isinstance(answer, PayloadAnswer):
            sized = isinstance(answer.payload, bytes) and len(answer.payload) == step.mask.size
            sound = sized and isinstance(answer, Update) == isinstance(step, Train)
        else:
            sound = isinstance(answer, Decline)
        return "" if sound else "it does not fit this step of the masked sum"

    def contributors(self) -> list[str] | None:
        if isinstance(self.instruction, DataInstruction):
            return None
        members = (self._setup.members[self._state.ring[place]] for place in self._state.arrived)
        return [each.address for each in by_name(members)]

    def step(self, answers: Iterable[tuple[Member, Answer]], count: int) -> bool:
        state, least = self._state, self._job.privacy.min_group
        try:
            if isinstance(self.instruction, Unmask):
                self._unmask(self._pieces(answers))
                return False
            if count < least:
                raise CoveyError(f"{count} devices are left, and privacy.min_group is {least}")
            if isinstance(self.instruction, Advertise):
                following = self._form_ring(answers)
            elif isinstance(self.instruction, Share):
                state.boxes = self._pieces(answers)
                following = state.subject = replace(state.subject, mask=self._mask())
            else:
                following = self._add_up(answers)
        except CoveyError as error:
            raise CoveyError(f"a masked sum was abandoned: {error.cause}") from None
        self._setup.records.put(self._key, state)
        self._enter(following)
        return True

    def close(self) -> None:
        self._setup.records.delete(self._key)
        self._setup.records.make_final()  # Its answers go too, and they hold the masks' secrets.

    def _form_ring(self, answers: Iterable[tuple[Member, Answer]]) -> Instruction:
        setup, state, privacy = self._setup, self._state, self._job.privacy
        members = [(each.address, keys) for each, keys in answers if isinstance(keys, Keys)]
        graph = graph_for(len(members), privacy.corrupt, privacy.dropouts)
        if graph is None:
            raise CoveyError("privacy.corrupt and privacy.dropouts call for too many neighbours")
        # The order need not be secret, only unknown until the members are fixed.
        random.Random(setup.entropy(32)).shuffle(members)
        state.ring, state.keys = [each[0] for each in members], [each[1] for each in members]
        state.graph = graph
        if isinstance(state.subject, Train) or setup.records.get_bytes(LAST_GRAPH) is None:
            setup.records.put(LAST_GRAPH, graph)
        return Share(setup.new_id(), state.number, graph.threshold)

    def _pieces(self, answers: Iterable[tuple[Member, Answer]]) -> dict[int, tuple[bytes, ...]]:
        return {self._places[m.address]: a.pieces for m, a in answers if isinstance(a, Shares)}

    def _mask(self) -> Mask:
        subject, group, length = self._state.subject, len(self._state.boxes), 1.0
        if isinstance(subject, Train):
            usual = self._setup.records.get(USUAL_LENGTH, float)
            length = subject.bound or (usual * subject.rate if usual else _FIRST_LENGTH)
        size = shape_of(subject, group, self._job, self._setup.revisions).size
        return Mask(self._state.number, group, size, min(max(length, math.ldexp(1, -40)), 1e20))

    def _empty(self) -> MaskedVector:
        subject = self._state.subject
        assert subject.mask is not None
        return MaskedVector(shape_of(subject, subject.mask.group, self._job, self._setup.revisions))

    def _add_up(self, answers: Iterable[tuple[Member, Answer]]) -> Instruction:
        state, tallies = self._state, self._empty()
        for member, answer in answers:
            assert isinstance(answer, PayloadAnswer) and isinstance(answer.payload, bytes)
            tallies.add(answer.payload)
            state.arrived.add(self._places[member.address])
        if obstacle := protocol.obstacle(state.graph, state.boxes.keys(), state.arrived):
            raise CoveyError(obstacle)
        state.masked, state.boxes = tallies.pack(), dict.fromkeys(state.boxes, ())
        return Unmask(self._setup.new_id(), state.number, len(state.arrived))

    def _unmask(self, pieces: dict[int, tuple[bytes, ...]]) -> None:
        state, tallies = self._state, self._empty()
        tallies.add(state.masked)
        protocol.unmask(tallies, state.graph, state.keys, state.boxes.keys(), state.arrived, pieces)
        if self._job.privacy.epsilon:
            tallies.fold()
        self.total = tallies


def _card(member: Member, keys: Keys) -> Neighbour:
    return Neighbour(member.key, keys.sealing, keys.masking, keys.signature)
