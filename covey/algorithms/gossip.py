"""Graph learning: decentralised SGD (Lian et al., arXiv:1705.09056) in Pregel's supersteps.

A round is a superstep. Each device mixes its own model with what its neighbours sent in the last
one, trains it, and sends it to them. As in CHOCO-SGD (arXiv:1902.00340), it mixes compressed copies
only, its own among them, so that what compression leaves out stays where it is. A copy is of the
offset from the fleet's weights, which all hold, so a lost message spoils no later one.

The fleet's model is FedAvg's, from the changes that training made. It is what the gate judges, what
a new device starts from, and a neighbour of every device.
"""

import contextlib
import dataclasses
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace

from covey.algorithms.algorithm import Change, RoundAnswers, ServerState, Step
from covey.algorithms.fedavg import FedAvg, local_steps
from covey.algorithms.training import LocalTraining
from covey.codec import LARGEST_CHANGE, Vector, from_bytes, to_bytes
from covey.errors import GarbageError
from covey.job import Job
from covey.job.topology import GraphSettings
from covey.job.train import Augment
from covey.job.traits import Conflict, Need, Trait
from covey.tasks import task_of
from covey.wire.peers import MOST_NEIGHBOURS, PIECE_BYTES


class OwnModel(msgspec.Struct, frozen=True, array_like=True):
    """A device's memory of its last superstep."""

    restart: int
    base: bytes
    weights: bytes
    sent: bytes


def own_model(memory: bytes) -> OwnModel | None:
    """None if it has none, or that is damaged. It then starts again from the fleet's."""
    with contextlib.suppress(msgspec.DecodeError):
        return msgspec.msgpack.decode(memory, type=OwnModel)
    return None


class Gossip(FedAvg):
    """The aggregator's half is FedAvg's, with less momentum if devices heed it little."""

    title, section, talks = "graph learning", "graph", True
    chosen_by = "graph.edges and no train.method"
    gives = FedAvg.gives | Trait.NEIGHBOURS
    device_keys = "graph.mix", "graph.fleet", "graph.readings", "graph.wait"
    implied = {"train.devices_per_round": 10_000}

    def is_asked_for(self, table: Mapping[str, Any]) -> bool:
        return bool(table.get(self.section))

    def has_own_model(self, job: Job) -> bool:
        return True

    def needs(self, job: Job) -> Iterator[Need]:
        reason = 'a device\'s own model must win on known answers, and the task "{task}" has none'
        yield Need(Trait.CLASSES | Trait.VALUES, reason, "Remove [graph].")
        reason = "each device sends its own model to its neighbours, which {stage} can't hide"
        yield Need(Trait.EACH_ANSWER, reason, "Remove [privacy], or [graph].")

    def conflicts(self, job: Job) -> Iterator[Conflict]:
        graph, task, data = job.graph, task_of(job), job.data
        yield not graph.links, "the job's graph has no edges", 'Set graph.edges = "edges.csv".'
        for name, count in Counter({k: len(x) for k, x in graph.shares().items()}).most_common(1):
            reason = f'"{name}" has {count:,} neighbours, and the most is {MOST_NEIGHBOURS}'
            yield count > MOST_NEIGHBOURS, reason, "Keep only the closest."
        for is_set, key, why in (
            (job.aggregate.mode != "sync", "aggregate.mode", "its supersteps are sync rounds"),
            (job.personal.layers, "[personal]", "each device has a model of its own already"),
            (job.cohorts.tag, "[cohorts]", "each device has a model of its own already"),
            (task.has_band, "a band of quantiles", "that is the release's, not a device's model's"),
            (not data.held_out, "data.held_out = 0", "a device must judge its own model"),
            (job.link.disconnect, "link.disconnect", "a device must be there for its neighbours"),
            (job.link.budget_mb, "link.budget_mb", "no device can limit what its neighbours send"),
        ):
            yield is_set, f"graph learning can't go with {key}: {why}", "Remove one of the two."
        yield (
            graph.readings
            and not (task.reads_neighbours and data.target in data.channels and not data.group),
            "graph.readings is for a forecast of one series: a data.target that is a channel",
            "Remove it. Or set data.target, remove data.group, and leave only steps in [forecast].",
        )
        yield (
            graph.readings and (job.augment != Augment() or job.model.is_imported),
            "neither [augment] nor an .onnx architecture can take the neighbours' readings",
            "Remove graph.readings, or the other.",
        )
        yield (
            not graph.readings and graph.wait != GraphSettings().wait,
            "graph.wait is set, but does nothing without graph.readings",
            "Set that too, or remove it.",
        )

    def local(self, training: LocalTraining) -> Change:
        round, codec, start = training.round, training.codec, _mixed(training)
        change = local_steps(dataclasses.replace(training, weights=start))
        own = start + change.delta
        budget = min(round.update_bytes, PIECE_BYTES)
        sent = codec.encode(codec.owed(own - training.weights), budget)
        memory = OwnModel(round.restart, round.weights, to_bytes(own), sent)
        return dataclasses.replace(
            change, memory=msgspec.msgpack.encode(memory), for_neighbours=sent
        )

    def apply(self, state: ServerState, answers: RoundAnswers) -> Step:
        # Momentum takes the fleet's model ahead of the devices', and only their pull corrects it.
        job, merging = state.job, state.job.aggregate
        damped = replace(merging, momentum=merging.momentum * min(1, 2 * job.graph.fleet))
        return super().apply(
            dataclasses.replace(state, job=replace(job, aggregate=damped)), answers
        )


def _mixed(training: LocalTraining) -> Vector:
    """A neighbour that has not been heard has no say."""
    last, settings, codec = own_model(training.memory), training.job.graph, training.codec
    if last is None or last.restart != training.round.restart:
        return training.weights
    own, total, weight = from_bytes(last.weights), np.zeros_like(training.weights), 0.0
    for heard in (each for each in training.heard if each.base == last.base):
        with contextlib.suppress(GarbageError):
            if np.abs(offset := codec.decode(heard.payload)).max() < LARGEST_CHANGE:
                total, weight = total + np.float32(heard.weight) * offset, weight + heard.weight
    if weight:
        gap = total / np.float32(weight) - codec.decode(last.sent)
        own = np.add(own, settings.mix * gap, dtype=np.float32)
    # Running statistics are the fleet's, as no mixture of offsets is sure to be a variance.
    return training.weights + codec.owed((1 - settings.fleet) * (own - training.weights))
