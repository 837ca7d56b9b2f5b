"""Masked rounds in the storm of `support.faults`. MASKED_SEEDS=0:300 runs more than the usual.

As there, the checks use only what crossed the wire and what reached a disk.
"""

import functools
import os
from collections import defaultdict
from unittest import mock

import msgspec
import numpy as np
import pytest
from support import faults
from support.logs import make_job, write_fleet

from aggregator.jobs.records import Progress
from aggregator.monitoring.status import read_status
from covey.codec import from_bytes
from covey.privacy import protocol
from covey.privacy.ledger import LEDGER, Ledger
from covey.privacy.projection import Projection
from covey.wire import chunks
from covey.wire.answers import Keys, PayloadAnswer, Shares
from covey.wire.instructions import DataInstruction, Unmask
from covey.wire.messages import Order, Report
from covey.wire.topics import parse
from edge_agent.session.identity import Identity
from simulations import virtual

SEEDS = range(*map(int, os.environ.get("MASKED_SEEDS", "0:12").split(":")))
ROUNDS = 4
GIVEN = (
    'privacy.classes=["idle", "run", "stall"]',
    "privacy.normalisation={flow=[12,2], heat=[300,9]}",
)


def read(rows, key, kind):
    return msgspec.msgpack.decode(rows[key], type=kind) if key in rows else kind()


class Aggregator(faults.Mortal, virtual.AggregatorHost):
    partition = faults.Aggregator.partition

    def apply(self, effect):
        # No device here is faulty, so a sum that is given up as spoiled was unmasked wrongly.
        assert "do not add up" not in getattr(effect, "text", ""), "a wrong sum"
        super().apply(effect)

    def audit(self, before, after):
        old, new = (read(rows, "progress", Progress).round for rows in (before, after))
        if self.job.privacy.epsilon:
            keys = (key for key in after if key.startswith("participant/"))
            counts = (read(after, key, dict).get("merged", 0) for key in keys)
            assert read(after, LEDGER, Ledger).turns == max(counts, default=0), "a turn was free"
        if new == old or self.job.privacy.epsilon:
            return
        (name,) = [key for key in before if key.startswith("sum/round/")]
        merged = [
            self.world.updates[a, int(name.rpartition("/")[2])] for a in self.merged(before, after)
        ]
        changes, weights = zip(*merged, strict=True)
        assert len(merged) >= 3, "too small a group was unmasked"
        mean = np.average(changes, 0, weights)
        np.testing.assert_allclose(
            from_bytes(after[faults.VELOCITY]), mean, atol=1e-5, err_msg="a wrong sum"
        )

    def merged(self, before, after):
        keys = [key for key in before if key.startswith("participant/")]
        counts = (
            [read(rows, key, dict).get("merged", 0) for key in keys] for rows in (before, after)
        )
        return [
            key.removeprefix("participant/")
            for key, a, b in zip(keys, *counts, strict=True)
            if b > a
        ]


class Device(faults.Device):
    def audit(self, before, after):
        if "job/0/unmasked" in after and "job/0/unmasked" not in before:
            key = self.core.session.address, self.core.run.outbox.answer.id
            assert key not in self.world.updates, "a round was trained twice"
            sent = after["job/0/unmasked"]
            self.world.updates[key] = from_bytes(sent), self.world.weights[sent]


def check_wire(world):
    """For each sum a device masks one vector and reveals one set of shares, with fresh keys."""
    instructions, said, keys = {}, defaultdict(set), defaultdict(set)
    for each in world.wire:
        address, message = parse(each.topic)[0], world.read(each)
        if isinstance(message, Order) and message.instruction:
            instructions[message.instruction.id] = message.instruction
        if not isinstance(message, Report) or (answer := message.answer) is None:
            continue
        instruction = instructions[answer.id]
        if isinstance(answer, Keys):
            keys[answer.masking].add((address, answer.id))
        elif isinstance(answer, Shares) and isinstance(instruction, Unmask):
            said[address, instruction.sum, "shares"].add(answer.pieces)
        elif isinstance(answer, PayloadAnswer):
            assert isinstance(instruction, DataInstruction) and instruction.mask, (
                "an answer was not masked"
            )
            said[address, instruction.mask.sum, "vector"].add(answer.payload)
    assert said and all(len(each) == 1 for each in (*said.values(), *keys.values()))


def weather(seed, logs, *settings):
    world = faults.Storm(seed)
    world.weights, chance, encode = {}, world.chance, Projection.encode
    noise = "privacy.epsilon=50", *GIVEN
    job = make_job(
        "privacy.secure_aggregation=true",
        *(noise if seed % 6 == 5 else [f"train.quorum={chance.choice([1, 0.8])}"]),
        "aggregate.momentum=0",
        "train.deadline=40",
        f"train.interval={chance.choice([0, 0, 25])}",
        f"link.disconnect={chance.choice(['false', 'false', 'true'])}",
        "link.heartbeat=200",
        "train.steps=2",
        "compression.update_bytes=32",
        "release.every=2",
        *settings,
        rounds=ROUNDS,
        devices=4,
    )

    def watched(*arguments):
        tallies, sent, left = encode(*arguments)
        world.weights[sent.tobytes()] = tallies.numbers[0]
        return tallies, sent, left

    with (
        mock.patch.object(chunks, "INLINE_BYTES", chance.choice([30, 8192, 8192])),
        mock.patch.object(Projection, "encode", watched),
    ):
        try:
            run(world, job, logs)
        except Exception as error:
            raise AssertionError(f"masked seed {seed} failed: {error}") from error


def run(world, job, logs):
    aggregator, world.raging = Aggregator(world, job), False
    aggregator.start()
    world.raging, devices = True, []
    for folder in sorted(logs.iterdir()):
        identity = Identity(
            folder.name, world.secret(folder.name), aggregator.token(), least_group=3
        )
        data = functools.partial(faults._dataset, folder)
        devices.append(Device(world, identity, data, faults._runtime))
        devices[-1].start()
    for _ in range(world.chance.randrange(40)):
        when = world.chance.uniform(0, faults.STORM_SECONDS) * world.chance.random()
        world.after(when, lambda: faults._meddle(world, aggregator, devices))
    world.run(lambda: False, faults.STORM_SECONDS)
    world.raging = False

    def settled():
        idle = all(host.alive and host.core.run.outbox.answer is None for host in devices)
        return idle and aggregator.alive and aggregator.core.done

    finished = world.run(settled, 6000)
    status = read_status(aggregator.records, running=True)
    assert finished and status.round == ROUNDS, f"the fleet did not finish: {status}"
    assert not aggregator.store.names("sum/"), "a sum's records were left behind"
    check_wire(world)


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    return write_fleet(tmp_path_factory.mktemp("five"), devices=5, rows=80)


def test_sums_are_exact_and_secrets_are_used_once_whatever_fails(logs):
    for seed in SEEDS:
        weather(seed, logs)


def test_the_harness_catches_a_mask_that_is_left_in(logs, monkeypatch):
    """The planted bug: nothing is done about a device that shared, and then dropped out."""
    monkeypatch.setattr(protocol, "_needed", lambda graph, shared, arrived: sorted(arrived))
    with pytest.raises(AssertionError, match=r"(?s)masked seed \d+ failed: .*a wrong sum"):
        for seed in range(12):
            weather(seed, logs, *GIVEN)
