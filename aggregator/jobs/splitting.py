"""The aggregator's side of a split model: its back, and the turns of its rounds and gates.

Rounds and devices know only the front. The back is joined to it for a candidate, so a release is an
ordinary whole model. Each turn's result is stored when the turn ends. After a restart, the answers
that the open turn has stored are trained on again. The order in which devices answer changes the
back a little, so a real fleet does not repeat a rehearsal bit for bit.
"""

import zlib
from collections.abc import Callable, Iterable
from functools import cached_property

import msgspec
import numpy as np
from msgspec.structs import asdict, replace

from aggregator.jobs.history import History
from aggregator.jobs.settings import JobSettings
from covey.algorithms.split import BLOCK_ROWS, Activations, Back, read_blocks, settings_of
from covey.codec import Vector, from_bytes, to_bytes, weights_id
from covey.codec.matrices import most_bytes
from covey.errors import CoveyError, GarbageError
from covey.plan import Trainer
from covey.plan.halves import Cut, back_of, cut_of, in_front
from covey.revision import RevisionStore
from covey.sampling import Member
from covey.stages.stage import Exchange
from covey.state.records import Records
from covey.wire.answers import MOST_SCORED, Answer, Decline, Findings
from covey.wire.fields import MAX_OBJECT_BYTES
from covey.wire.instructions import (
    DataInstruction,
    Instruction,
    Score,
    ScoreTurn,
    Train,
    TrainTurn,
    Turn,
    revisions_of,
    room_for,
    weights_of,
)

_BACK, _KEPT = "back", "activations/"


class _Saved(msgspec.Struct, array_like=True):
    weights: bytes
    optimiser: dict[str, bytes] = {}


class SplitModels:
    """Takes models apart and joins them. One that is not split passes through as it is."""

    def __init__(
        self, settings: JobSettings, revisions: RevisionStore, history: History, records: Records
    ) -> None:
        self.settings, self.revisions, self.history = settings, revisions, history
        self.records = records
        self._loaded: tuple[bytes, Trainer] | None = None

    def cut(self, name: bytes) -> Cut:
        cut = cut_of(self.revisions[name].plan)
        assert cut is not None
        return cut

    def trainer(self, whole: bytes) -> Trainer:
        revision = self.revisions[whole]
        if self._loaded is None or self._loaded[0] != revision.graph:
            self._loaded = revision.graph, Trainer(back_of(revision.plan, self.cut(whole)))
        return self._loaded[1]

    def apart(self, whole: bytes, weights: Vector) -> tuple[Vector, Vector]:
        front = in_front(self.revisions[whole].plan, self.cut(whole))
        return weights[front], weights[~front]

    def joined(self, name: bytes, head: bytes) -> Vector:
        """The whole weights, given those that rounds train."""
        if not (whole := self.revisions[name].whole_id):
            return self.history.weights(head)
        front = in_front(self.revisions[whole].plan, self.cut(whole))
        weights = np.empty(len(front), np.float32)
        weights[front] = self.history.weights(head)
        weights[~front] = from_bytes(self.records.need_bytes(_BACK))
        return weights

    def start_from(self, name: bytes, weights: Vector) -> Vector:
        """Keeps the back of whole weights, and returns those that rounds train."""
        self.records.delete(_BACK)
        if whole := self.revisions[name].whole_id:
            weights, back = self.apart(whole, weights)
            self.records.put_bytes(_BACK, to_bytes(back))
        return weights

    def is_served(self, name: bytes) -> bool:
        """False for a model that is too large for the devices."""
        cut = cut_of(self.revisions[name].plan)
        return cut is None or cut.serve_mb <= self.settings.job.split.device_mb

    def forget(self, address: str = "") -> None:
        """The kept activations of that device, or of all."""
        self.records.delete_all(_KEPT + address)

    def exchange(
        self, name: str, subject: DataInstruction, at: Instruction | None, new_id: Callable[[], int]
    ) -> Exchange | None:
        """For a round or a gate that takes turns. `at` is the one that it had come to."""
        revisions, records = self.revisions, self.records.within(f"turns/{name}/")
        if isinstance(subject, Train) and revisions[subject.revision].whole_id:
            first = at if isinstance(at, TrainTurn) else TrainTurn(**asdict(subject))
            return _Round(self, records, subject, first, new_id, opening=at is None)
        if isinstance(subject, Score) and isinstance(at, ScoreTurn):
            return _Gate(self, records, subject, at, new_id, opening=False)
        splits = revisions.current and revisions.current.whole_id
        if isinstance(subject, Score) and splits and not at:
            fronts = self._of_fronts(subject)
            if fronts != subject:
                return _Gate(
                    self, records, subject, ScoreTurn(**asdict(fronts)), new_id, opening=True
                )
        return None

    def _of_fronts(self, score: Score) -> Score:
        for keys in (("weights", "revision"), ("rival", "rival_revision"))[: 1 + bool(score.rival)]:
            weights, whole = (getattr(score, key) for key in keys)
            if (name := self.revisions.front_of(whole)) != whole:
                front, _ = self.apart(whole, self.history.weights(weights))
                stored = self.history.store(weights_id(front), front)
                score = replace(score, **dict(zip(keys, (stored, name), strict=True)))
        return score


class _Turns(Exchange):
    """Devices send activations and get a reply, until the last turn asks for the answer itself."""

    instruction: TrainTurn | ScoreTurn

    def __init__(
        self,
        models: SplitModels,
        records: Records,
        subject: DataInstruction,
        instruction: TrainTurn | ScoreTurn,
        new_id: Callable[[], int],
        *,
        opening: bool,
    ) -> None:
        super().__init__(subject)
        self._models, self._records, self._new_id = models, records, new_id
        self.instruction, self._replies, self._more = instruction, dict[str, bytes](), False
        if opening:
            self.instruction = replace(instruction, turn=Turn(0, min(self._room, MAX_OBJECT_BYTES)))

    @property
    def _room(self) -> int:
        raise NotImplementedError

    def _reply_to(self, address: str, payload: bytes) -> bytes:
        raise NotImplementedError

    @property
    def has_steps(self) -> bool:
        return bool(self.instruction.turn.answer_bytes)

    @property
    def goes_on(self) -> bool:
        return self.has_steps

    def quorum(self, share: float, chosen: int) -> float:
        return 1.0 if self.instruction.turn.index else share

    def reply_for(self, address: str) -> bytes | None:
        return self._records.get_bytes(f"reply/{address}") or b""

    def fault_in(self, member: Member, answer: Answer) -> str:
        """A sound answer is worked on at once, while the others are still on their way."""
        if isinstance(answer, Decline):
            return ""
        payload = answer.payload if isinstance(answer, Findings) else None
        if not isinstance(payload, bytes) or len(payload) > room_for(self.instruction):
            return "it is not the activations that the turn asks for"
        try:
            self._replies[member.address] = self._reply_to(member.address, payload)
        except (GarbageError, msgspec.DecodeError, RecursionError) as error:
            return str(error)
        except CoveyError as error:
            return error.cause
        return ""

    def step(self, answers: Iterable[tuple[Member, Answer]], count: int) -> bool:
        self._records.delete_all("reply/")
        for member, answer in answers:
            if member.address in self._replies or not self.fault_in(member, answer):
                self._records.put_bytes(f"reply/{member.address}", self._replies[member.address])
        turn = self.instruction.turn
        turn = Turn(turn.index + 1, turn.answer_bytes * self._more)
        self.instruction = replace(self.instruction, id=self._new_id(), turn=turn)
        self._replies, self._more = {}, False
        return bool(count)

    def contributors(self) -> list[str] | None:
        return [] if self.has_steps else None

    def close(self) -> None:
        self._records.delete_all()


class _Round(_Turns):
    @cached_property
    def _back(self) -> Back:
        models, front = self._models, self._models.revisions[self.subject.revision]
        saved = self._records.get(_BACK, _Saved) or _Saved(models.records.need_bytes(_BACK))
        cut, trainer = models.cut(front.whole_id), models.trainer(front.whole_id)
        classes = len(front.profile.classes)
        back = Back(models.settings.job, cut, trainer, classes, from_bytes(saved.weights))
        back.optimiser = {name: from_bytes(each).copy() for name, each in saved.optimiser.items()}
        return back

    @property
    def _room(self) -> int:
        return self._back.room

    @property
    def _terms(self) -> tuple[bytes, int]:
        """Kept activations are of use only under those that they came with."""
        return self.subject.revision, settings_of(self._models.settings.job).bits

    def _kept(self, address: str) -> Activations:
        kept = self._models.records.get(_KEPT + address, tuple[tuple[bytes, int], Activations])
        return kept[1] if kept and kept[0] == self._terms else Activations()

    def reply_for(self, address: str) -> bytes | None:
        turn = self.instruction.turn.index
        return super().reply_for(address) if turn else self._kept(address).sketch

    def _reply_to(self, address: str, payload: bytes) -> bytes:
        round = self.instruction
        assert isinstance(round, TrainTurn)
        message, job = msgspec.msgpack.decode(payload, type=Activations), self._models.settings.job
        frozen = not self._models.revisions[round.revision].is_trainable
        seed = zlib.crc32(f"{job.train.seed} {round.round} {round.turn.index} {address}".encode())
        used = self._kept(address) if frozen and not message.blocks else message
        reply = self._back.train(used, round, seed)
        if frozen and message.blocks:
            self._models.records.put(_KEPT + address, (self._terms, message))
        self._more |= message.more and round.turn.index + 1 < self._back.most_turns
        return msgspec.msgpack.encode(reply)

    def step(self, answers: Iterable[tuple[Member, Answer]], count: int) -> bool:
        goes_on, back = super().step(answers, count), self._back
        state = {name: to_bytes(each) for name, each in back.optimiser.items() if self.has_steps}
        self._records.put(_BACK, _Saved(to_bytes(back.weights), state))
        return goes_on

    def on_merged(self) -> None:
        self._models.records.put_bytes(_BACK, to_bytes(self._back.weights))


class _Gate(_Turns):
    @property
    def _wholes(self) -> list[tuple[bytes, bytes]]:
        """The revision and the weights of each model that is split."""
        names = zip(revisions_of(self.subject), revisions_of(self.instruction), strict=True)
        models = zip(names, weights_of(self.subject), strict=True)
        return [(whole, weights) for (whole, front), weights in models if whole != front]

    @cached_property
    def _backs(self) -> list[tuple[bytes, Vector]]:
        models = self._models
        return [(x, models.apart(x, models.history.weights(id))[1]) for x, id in self._wholes]

    @property
    def _room(self) -> int:
        bits, blocks = (
            settings_of(self._models.settings.job).bits,
            2 + 2 * MOST_SCORED // BLOCK_ROWS,
        )
        widths = (self._models.cut(whole).width for whole, _ in self._wholes)
        return sum(blocks * most_bytes(BLOCK_ROWS, width, bits) for width in widths)

    def _reply_to(self, address: str, payload: bytes) -> bytes:
        sent, outputs = msgspec.msgpack.decode(payload, type=list[list[bytes]]), []
        if len(sent) != len(self._backs):
            raise GarbageError("it has not the activations of each model")
        job = self._models.settings.job
        for blocks, (whole, weights) in zip(sent, self._backs, strict=True):
            width, size = self._models.cut(whole).width, job.optimiser.batch_size
            rows = read_blocks(blocks, width, settings_of(job).bits, 2 * MOST_SCORED)
            batches = (rows[at : at + size] for at in range(0, len(rows), size))
            outputs.append(
                b"".join(map(to_bytes, self._models.trainer(whole).forward(weights, batches)))
            )
        return msgspec.msgpack.encode(outputs)
