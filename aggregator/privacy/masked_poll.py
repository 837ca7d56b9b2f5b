"""A poll whose answers are masked. It is four polls in turn, and ends with only their sum."""

import math
import random
from collections.abc import Iterable

import msgspec
from msgspec.structs import replace

from aggregator.context import Context
from aggregator.devices.poll import Poll
from aggregator.devices.roster import Device
from aggregator.stored import Question
from covey.errors import CoveyError
from covey.privacy import protocol
from covey.privacy.graph import Graph, graph_for
from covey.privacy.masks import Tallies
from covey.privacy.shamir import SECRET_BYTES
from covey.privacy.shapes import shape_of
from covey.wire.answers import Answer, Cargo, Decline, Keys, Shares, Update
from covey.wire.tasks import Advertise, DataTask, Mask, Neighbour, Share, Task, Train, Unmask

LAST_GRAPH = "privacy/graph"
USUAL_LENGTH = "privacy/length"
"""Of the last round's weighted updates, for each unit of its learning rate."""
_FIRST_LENGTH = 3.0  # Too low a guess only evens out the weights; too high would round to nothing.


class _Sum(msgspec.Struct):
    subject: DataTask
    number: int
    asked: int
    ring: list[str] = []
    graph: Graph = Graph(0, 0, 0)
    keys: list[Keys] = []
    boxes: dict[int, tuple[bytes, ...]] = {}
    """By the sender's place on the ring."""
    arrived: set[int] = set()
    masked: bytes = b""
    """The sum of the vectors that arrived."""


def poll_kind(context: Context) -> type[Poll]:
    return MaskedPoll if context.job.privacy.secure_aggregation else Poll


class MaskedPoll(Poll):
    """`task` is the current step's. Asking whether it is `over` takes any step that is due."""

    def __init__(self, context: Context, name: str, question: Question) -> None:
        self._sum = context.records.need(f"sum/{name}", _Sum)
        self.total: Tallies | None = None
        self._begin(context, name, question)

    def _begin(self, context: Context, name: str, question: Question) -> None:
        super().__init__(context, name, question)
        self.asked, self._tailored = self._sum.asked, dict[str, Task]()
        self._places = {address: place for place, address in enumerate(self._sum.ring)}

    @classmethod
    def open(
        cls,
        context: Context,
        name: str,
        task: Task,
        chosen: list[str],
        seconds: float | None = None,
    ) -> Poll:
        assert isinstance(task, DataTask)
        job, first = context.job, Advertise(context.new_task())
        if graph_for(len(chosen), job.privacy.corrupt, job.privacy.dropouts) is None:
            devices = [context.roster.devices[address] for address in chosen]
            chosen = context.sample(devices, job.train.devices_per_round, f"sum {task.task}")
        context.records.put(f"sum/{name}", _Sum(task, first.task, len(chosen)))
        return super().open(context, name, first, chosen, seconds)

    @property
    def subject(self) -> Task:
        return self._sum.subject

    @property
    def goes_on(self) -> bool:
        return not isinstance(self.task, Unmask)

    def can_do(self, device: Device) -> bool:
        """One that is resting can still help to unmask the sum that it is in."""
        if self.goes_on:
            return super().can_do(device)
        return device.reachable(self.deadline) and not device.short_of_bytes

    def task_for(self, device: Device) -> Task:
        if isinstance(self.task, Advertise):
            return self.task
        if device.address not in self._tailored:
            self._tailored[device.address] = self._tailor(self._places[device.address])
        return self._tailored[device.address]

    def _tailor(self, place: int) -> Task:
        task, state, devices = self.task, self._sum, self._context.roster.devices
        around = state.graph.neighbours(place)
        if isinstance(task, Share):
            cards = (_card(devices[state.ring[n]], state.keys[n]) for n in around)
            return replace(task, neighbours=tuple(cards))
        if isinstance(task, Unmask):
            return replace(task, arrived=tuple(n in state.arrived for n in around))
        assert isinstance(task, DataTask) and task.mask is not None
        slot = state.graph.slot
        boxes = (state.boxes[n][slot(n, place)] if n in state.boxes else b"" for n in around)
        return replace(task, mask=replace(task.mask, boxes=tuple(boxes)))

    def fault_in(self, device: Device, answer: Answer) -> str:
        """Nothing can be checked but an answer's kind, its size and its signatures."""
        task, degree = self.task, self._sum.graph.degree
        if isinstance(task, Advertise) and isinstance(answer, Keys):
            card = _card(device, answer)
            sound = protocol.is_sound(card, self._context.facts.fleet, task.task)
        elif isinstance(task, Share | Unmask) and isinstance(answer, Shares):
            sizes = {protocol.BOX_BYTES} if isinstance(task, Share) else {0, SECRET_BYTES}
            sound = len(answer.pieces) == degree and set(map(len, answer.pieces)) <= sizes
        elif isinstance(task, DataTask) and task.mask and isinstance(answer, Cargo):
            sized = isinstance(answer.payload, bytes) and len(answer.payload) == task.mask.size
            sound = sized and isinstance(answer, Update) == isinstance(task, Train)
        else:
            sound = isinstance(answer, Decline)
        return "" if sound else "it does not fit this step of the masked sum"

    def record(self, device: Device, answer: Answer) -> None:
        super().record(device, answer)
        self._tailored.pop(device.address, None)

    def contributors(self) -> list[Device]:
        if isinstance(self.task, DataTask):
            return super().contributors()
        devices = (self._context.roster.devices[self._sum.ring[p]] for p in self._sum.arrived)
        return sorted(devices, key=lambda device: device.name)

    def over(self, quorum: float = 1.0) -> bool:
        while self.total is None and not self.failure:
            least = self._context.job.privacy.min_group / max(len(self.chosen), 1)
            if not super().over(max(quorum, least) if isinstance(self.task, DataTask) else 1.0):
                return False
            try:
                self._step()
            except CoveyError as error:
                self.failure = f"a masked sum was abandoned: {error.cause}"
                self.useful = 0
        return True

    def _step(self) -> None:
        task, state, least = self.task, self._sum, self._context.job.privacy.min_group
        if isinstance(task, Unmask):
            self._unmask()
            return
        if self.useful < least:
            raise CoveyError(f"{self.useful} devices are left, and privacy.min_group is {least}")
        chosen = [device.address for device in Poll.contributors(self)]
        if isinstance(task, Advertise):
            following = self._form_ring()
        elif isinstance(task, Share):
            state.boxes = self._pieces()
            following = state.subject = replace(state.subject, mask=self._mask())
        else:
            following = self._add_up()
        context, name, seconds = self._context, self._name, self._seconds
        self.close()
        context.records.put(f"sum/{name}", state)
        context.records.put(f"poll/{name}", Question(following, chosen, seconds))
        context.review(chosen)
        self._begin(context, name, Question(following, chosen, seconds))

    def _form_ring(self) -> Task:
        context, state, privacy = self._context, self._sum, self._context.job.privacy
        members = [(d.address, keys) for d, keys in self.answers() if isinstance(keys, Keys)]
        graph = graph_for(len(members), privacy.corrupt, privacy.dropouts)
        if graph is None:
            raise CoveyError("privacy.corrupt and privacy.dropouts call for too many neighbours")
        # The order need not be secret, only unknown until the members are fixed.
        random.Random(context.entropy(32)).shuffle(members)
        state.ring, state.keys = [each[0] for each in members], [each[1] for each in members]
        state.graph = graph
        if isinstance(state.subject, Train) or context.records.get_bytes(LAST_GRAPH) is None:
            context.records.put(LAST_GRAPH, graph)
        return Share(context.new_task(), state.number, graph.threshold)

    def _pieces(self) -> dict[int, tuple[bytes, ...]]:
        answers = self.answers()
        return {self._places[d.address]: a.pieces for d, a in answers if isinstance(a, Shares)}

    def _mask(self) -> Mask:
        context, task, group = self._context, self._sum.subject, len(self._sum.boxes)
        length = 1.0
        if isinstance(task, Train):
            usual = context.records.get(USUAL_LENGTH, float)
            length = task.bound or (usual * task.rate if usual else _FIRST_LENGTH)
        size = shape_of(task, group, context.job, context.kit).size
        return Mask(self._sum.number, group, size, min(max(length, math.ldexp(1, -40)), 1e20))

    def _empty(self) -> Tallies:
        task, context = self._sum.subject, self._context
        assert task.mask is not None
        return Tallies(shape_of(task, task.mask.group, context.job, context.kit))

    def _add_up(self) -> Task:
        state, tallies = self._sum, self._empty()
        for device, answer in self.answers():
            assert isinstance(answer, Cargo) and isinstance(answer.payload, bytes)
            tallies.add(answer.payload)
            state.arrived.add(self._places[device.address])
        if obstacle := protocol.obstacle(state.graph, state.boxes.keys(), state.arrived):
            raise CoveyError(obstacle)
        state.masked, state.boxes = tallies.pack(), dict.fromkeys(state.boxes, ())
        return Unmask(self._context.new_task(), state.number, len(state.arrived))

    def _unmask(self) -> None:
        state, tallies = self._sum, self._empty()
        tallies.add(state.masked)
        shared = state.boxes.keys()
        protocol.unmask(tallies, state.graph, state.keys, shared, state.arrived, self._pieces())
        self.total, self.useful = tallies, len(state.arrived)

    def dismiss(self, addresses: Iterable[str]) -> None:
        super().dismiss(addresses)
        if not self.chosen:
            self._context.records.delete(f"sum/{self._name}")


def _card(device: Device, keys: Keys) -> Neighbour:
    return Neighbour(device.key, keys.sealing, keys.masking, keys.signature)
