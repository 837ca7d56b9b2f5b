"""Split learning (Vepakomma et al., arXiv:1812.00564), as SplitFed v2 (arXiv:2004.12088).

Each device trains its own copy of the model's front, and FedAvg merges those. The aggregator trains
the one back, on each device's activations as they arrive. A round takes several turns. In each, a
device steps through the gradients of its last batches, and sends the activations of the next. So a
gradient is up to `split.pipeline` - 1 steps old, as in PipeDream (arXiv:1806.03377).

A frozen front's activations are sent only when the device's windows have changed. The aggregator
keeps them, and draws its own batches.
"""

import dataclasses
import zlib
from collections.abc import Iterable, Iterator
from typing import Annotated, NamedTuple

import msgspec
import numpy as np
from msgspec.structs import replace

from covey.algorithms.algorithm import Change, Interim
from covey.algorithms.fedavg import FedAvg
from covey.algorithms.training import LocalTraining, Minibatch, steps_for
from covey.codec import Vector, from_bytes, to_bytes
from covey.codec.matrices import LOSSLESS, most_bytes, pack_matrix, unpack_matrix
from covey.data.changes import has_changed, sketch_examples
from covey.data.view import thinned
from covey.errors import CoveyError, GarbageError
from covey.faults import Code, Fault, FaultError
from covey.job import Job
from covey.job.aggregate import Aggregate
from covey.job.traits import Conflict, Need, Trait
from covey.least_counts import LEAST_WINDOWS
from covey.plan import Trainer
from covey.plan.halves import Cut
from covey.tasks import task_of
from covey.wire.instructions import Train, TrainTurn

BLOCK_ROWS = 256
"""Activations that are not a turn's batches are packed so many windows at a time."""
_MOST_KEPT = 1 << 23
"""Of one device's activations from a frozen front."""
_MOST_SKETCH_BYTES = 1 << 20
_MOST_WINDOWS = 100_000


class Crossing(NamedTuple):
    """`[split]`, with its defaults worked out."""

    bits: int
    pipeline: int


def settings_of(job: Job) -> Crossing:
    usual = Crossing(LOSSLESS, 1) if job.compression.ratio == 1 else Crossing(5, 8)
    return Crossing(job.split.bits or usual.bits, job.split.pipeline or usual.pipeline)


class Activations(msgspec.Struct, frozen=True, array_like=True):
    """What a device sends in a turn of a round."""

    blocks: list[bytes] = []
    targets: bytes = b""
    """Float32, class numbers too."""
    batch_size: Annotated[int, msgspec.Meta(ge=1)] = 1
    more: bool = False
    """It has further batches."""
    sketch: bytes = b""
    """From a frozen front: of its examples."""


class Gradients(msgspec.Struct, frozen=True, array_like=True):
    """The aggregator's reply."""

    block: bytes = b""
    loss: float = 0.0
    """The mean over those windows."""


class _Paused(msgspec.Struct, frozen=True, array_like=True):
    turn: int
    checksum: int
    """Of the windows whose activations were sent."""
    loss: float
    weights: bytes
    optimiser: dict[str, bytes]


class SplitLearning(FedAvg):
    """For the front, the aggregator's half is FedAvg's. For the back, it is `Back`."""

    title, section, talks = "split learning", "split", True
    chosen_by = 'train.method = "split"'
    gives = FedAvg.gives | Trait.ACTIVATIONS
    device_keys = "compression.ratio", "split.bits", "split.pipeline"
    implied = {"aggregate.momentum": 0}

    def needs(self, job: Job) -> Iterator[Need]:
        reason = 'the loss of the task "{task}" needs the window itself, which would have to travel'
        yield Need(Trait.CLASSES | Trait.VALUES, reason, 'Set train.method = "local".')
        reason = (
            "split learning sends each window's activations and label, which {stage} can't hide"
        )
        yield Need(Trait.EACH_ANSWER, reason, 'Remove [privacy], or set train.method = "local".')

    def conflicts(self, job: Job) -> Iterator[Conflict]:
        yield (
            replace(job.aggregate, cap=Aggregate().cap) != Aggregate(momentum=0.0),
            "split learning trains the back on each batch as it comes, so [aggregate] could act on "
            "only half of the model",
            "Remove that section.",
        )
        for key, is_set in (
            ("[personal]", job.personal.layers),
            ("[cohorts]", job.cohorts.tag),
            ("[upload]", job.upload.bytes),
            ("optimiser.proximal", job.optimiser.proximal),
            ("a band of quantiles", task_of(job).has_band),
        ):
            reason = f"{key} needs the whole model on a device, which split learning keeps from it"
            yield is_set, reason, 'Remove it, or set train.method = "local".'
        yield (
            job.train.warm_start,
            "a model whose last layer is solved, as with train.warm_start, can't be split",
            'Choose one that takes only steps, such as model.architecture = "cnn".',
        )
        yield (
            not job.optimiser.batch_size,
            "with optimiser.batch_size = 0, nothing would bound what crosses the cut",
            "Give a batch size.",
        )

    def local(self, training: LocalTraining) -> Change | Interim:
        if not isinstance(round := training.round, TrainTurn):
            raise CoveyError("it was told to train a whole model, and has only a front")
        if training.weights.size:
            return _turn(training, round)
        if round.turn.answer_bytes:
            return Interim(msgspec.msgpack.encode(_frozen(training)), b"")
        return _change(training, training.weights, _reply(training).loss)


def _reply(training: LocalTraining) -> Gradients:
    return msgspec.msgpack.decode(training.reply, type=Gradients)


def _change(training: LocalTraining, weights: Vector, loss: float) -> Change:
    return Change(weights - training.weights, training.count, loss, b"", training.class_means)


def checksum_of(arrays: Iterable[np.ndarray], start: int = 0) -> int:
    for each in arrays:
        start = zlib.crc32(each.tobytes(), start)
    return start


def require_same(before: object, now: object) -> None:
    if before != now:
        raise FaultError(Fault(Code.INTERRUPTED))


def pack_activations(rows: Iterable[np.ndarray], bits: int) -> bytes:
    if not np.isfinite(values := np.concatenate([*rows])).all():
        raise FaultError(Fault(Code.DIVERGED))
    return pack_matrix(values, bits)


def _targets(batches: Iterable[Minibatch]) -> bytes:
    return b"".join(np.asarray(targets, "<f4").tobytes() for _, targets in batches)


def _turn(training: LocalTraining, round: TrainTurn) -> Change | Interim:
    """Each turn draws the round's batches anew from its seed, so no window need be stored."""
    (bits, depth), trainer, turn = settings_of(training.job), training.trainer, round.turn.index
    seed, picks = training.seed(), [*training.picks(training.steps)]

    def batches(turn: int) -> list[Minibatch]:
        varying = dataclasses.replace(training, random=np.random.default_rng([seed, turn]))
        return [*map(varying.batch, picks[turn * depth :][:depth])]

    weights, optimiser, loss = training.weights, dict[str, np.ndarray](), 0.0
    if turn:
        paused = msgspec.msgpack.decode(training.memory, type=_Paused) if training.memory else None
        sent, reply = [windows for windows, _ in batches(turn - 1)], _reply(training)
        require_same(paused and (paused.turn, paused.checksum), (turn - 1, checksum_of(sent)))
        assert paused is not None
        weights, loss = from_bytes(paused.weights), paused.loss + reply.loss * len(sent)
        optimiser = {name: from_bytes(each).copy() for name, each in paused.optimiser.items()}
        if sent:
            rows = unpack_matrix(reply.block, trainer.width, bits, sum(map(len, sent)))
            steps = zip(sent, np.split(rows, len(sent)), strict=True)
            weights, _ = trainer.train(weights, steps, round.rate, seed + turn, optimiser=optimiser)
    if not round.turn.answer_bytes:
        return _change(training, weights, loss / max(len(picks), 1))
    now, message = batches(turn), Activations()
    if windows := [each for each, _ in now]:
        block = pack_activations(trainer.forward(weights, windows, seed + turn + 1), bits)
        more = (turn + 1) * depth < len(picks)
        message = Activations([block], _targets(now), training.batch_size, more)
    state = {name: to_bytes(each) for name, each in optimiser.items()}
    paused = _Paused(turn, checksum_of(windows), loss, to_bytes(weights), state)
    return Interim(msgspec.msgpack.encode(message), msgspec.msgpack.encode(paused))


def _frozen(training: LocalTraining) -> Activations:
    """The reply is the sketch of the examples whose activations the aggregator has."""
    found, trainer, size = training.examples, training.trainer, training.batch_size
    sketch = sketch_examples(found.windows, found.indices, found.targets)
    if not has_changed(training.reply, sketch, LEAST_WINDOWS):
        return Activations()
    chosen, blocks, targets = thinned(found.indices, _most_kept(trainer.width)), [], b""
    for block in np.split(chosen, range(BLOCK_ROWS, len(chosen), BLOCK_ROWS)):
        batches = [*map(training.batch, np.split(block, range(size, len(block), size)))]
        rows = trainer.forward(training.weights, (windows for windows, _ in batches))
        blocks.append(pack_activations(rows, settings_of(training.job).bits))
        targets += _targets(batches)
    return Activations(blocks, targets, size, sketch=sketch)


def _most_kept(width: int) -> int:
    return max(BLOCK_ROWS, _MOST_KEPT // width)


class Back:
    """The aggregator's half of a split model, in one round."""

    def __init__(self, job: Job, cut: Cut, trainer: Trainer, classes: int, weights: Vector) -> None:
        self._job, self._cut, self._trainer, self._classes = job, cut, trainer, classes
        self.weights, self.optimiser = weights, dict[str, np.ndarray]()
        self._bits, depth = settings_of(job)
        self._most_rows = depth * job.optimiser.batch_size if cut.front else _most_kept(cut.width)

    @property
    def room(self) -> int:
        """For a device's message."""
        rows, cut = self._most_rows, self._cut
        blocks = (1 + rows // BLOCK_ROWS) * most_bytes(BLOCK_ROWS, cut.width, self._bits)
        if cut.front:
            blocks = most_bytes(rows, cut.width, self._bits)
        return blocks + 4 * rows * int(np.prod(cut.targets)) + _MOST_SKETCH_BYTES * (not cut.front)

    @property
    def most_turns(self) -> int:
        """So that no device can keep a round open."""
        steps = steps_for(self._job, _MOST_WINDOWS, self._job.optimiser.batch_size)
        return -(-steps // settings_of(self._job).pipeline) if self._cut.front else 1

    def train(self, message: Activations, round: Train, seed: int) -> Gradients:
        """Raises `GarbageError` or `CoveyError`, with the weights as they were."""
        if not message.blocks:
            return Gradients()
        rows, targets = self._read(message)
        size = min(message.batch_size, self._job.optimiser.batch_size, len(rows))
        order, found = np.arange(len(rows)), list[np.ndarray]()
        if not self._cut.front:
            count = size * steps_for(self._job, len(rows), size)
            epochs = np.tile(order, (1 + count // len(rows), 1))
            order = np.random.default_rng(seed).permuted(epochs, axis=1).ravel()[:count]
        elif len(rows) > size * settings_of(self._job).pipeline:
            raise GarbageError("it has more batches than a turn takes")
        batches = ((rows[x], targets[x]) for x in np.split(order, range(size, len(order), size)))
        try:
            weights, loss = self._trainer.train(
                self.weights, batches, round.rate, seed, optimiser=self.optimiser, gradients=found
            )
            block = pack_activations(found, self._bits) if self._cut.front else b""
        except CoveyError:
            self.optimiser.clear()
            raise
        self.weights = weights
        return Gradients(block, loss)

    def _read(self, message: Activations) -> tuple[np.ndarray, np.ndarray]:
        rows = read_blocks(message.blocks, self._cut.width, self._bits, self._most_rows)
        shape = len(rows), *self._cut.targets
        if len(message.targets) != 4 * np.prod(shape):
            raise GarbageError("it has not one target for each window")
        targets = from_bytes(message.targets).reshape(shape)
        if not self._classes:
            return rows, targets
        if not np.isin(targets, range(self._classes)).all():
            raise GarbageError("it has a label that is none of the classes")
        return rows, targets.astype(np.int64)


def read_blocks(blocks: list[bytes], width: int, bits: int, most_rows: int) -> np.ndarray:
    parts = [np.zeros((0, width), np.float32)]
    for block in blocks:
        parts.append(unpack_matrix(block, width, bits, most_rows))
        most_rows -= len(parts[-1])
    return np.concatenate(parts)
