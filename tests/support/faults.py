"""A network, disks and clocks that fail as a seed says, and what must hold at each write.

The checks use only what crossed the wire and what reached a disk, never a core's own beliefs.
"""

import contextlib
import functools
import hashlib
import math
import random
from collections import Counter

import msgspec
import numpy as np
from msgspec.structs import replace

from aggregator.controls import Request, Rollback, Unpin
from aggregator.core import Edited
from aggregator.fleet.keys import stored_keys
from aggregator.jobs.records import Progress
from covey.algorithms.algorithm import Change
from covey.codec import from_bytes, weights_id
from covey.datasets import open_dataset
from covey.events import Connected, Disconnected, Publish, Save, Tick
from covey.wire.envelope import Signer
from covey.wire.messages import Order, Release, Verdict
from covey.wire.topics import parse
from edge_agent.jobs.runtime import Runtime
from edge_agent.jobs.work import Assess, Fit, ForJob
from simulations import virtual
from simulations.engine.shortcuts import SharedMemo
from support.wiretap import OpenWorld, forge

STORM_SECONDS = 300
YEAR = 365 * 86400
VELOCITY = "algorithm/velocity"  # With no momentum, it is the last round's mean update.
_AUDITED = {"job/0/payload", "job/0/releases"}
LOST, DOUBLED, LATE = "lost message", "doubled message", "late message"
POWER_CUT = "power cut at a write"
MEDDLING = ("partition", "crash", "clock jump", "replay", "forged order", "rollback")
_memo = SharedMemo()
_datasets, _trainers = {}, {}


class _Runtime(Runtime):
    """Loading a plan takes longer than training it, and most schedules use the same few."""

    def __init__(self):
        super().__init__(memo=_memo)

    def trainer(self, plan):
        key = plan.step, plan.frozen
        return _trainers.get(key) or _trainers.setdefault(key, super().trainer(plan))


_runtime = _Runtime()


class PowerCutError(Exception):
    pass


class Storm(OpenWorld):
    def __init__(self, seed):
        super().__init__(0)
        self.memo = _memo
        self.chance = chance = random.Random(seed)
        self.odds = {fault: chance.choice([0, 0.05, 0.25]) for fault in (LOST, DOUBLED, LATE)}
        self.odds[POWER_CUT] = chance.choice([0, 0.01, 0.05])
        self.raging = True
        self.injected = Counter()
        """How often each kind of fault has struck."""
        self.wire = []
        self.verdicts = {}
        self.signed = {}
        self.updates = {}
        self.trained_with = {}
        """The data settings of each update."""
        self.scored = []
        """The weights and data settings of each model that a device scored."""

    def maybe(self, fault):
        if strikes := self.raging and self.chance.random() < self.odds.get(fault, 0):
            self.injected[fault] += 1
        return strikes

    def delays(self, message):
        self.wire.append(message)
        address, said = parse(message.topic)[0], self.read(message)
        if isinstance(said, Order) and said.receipt:
            first = self.verdicts.setdefault(
                (address, said.job, said.receipt.id), said.receipt.verdict
            )
            assert first == said.receipt.verdict, "one answer got two verdicts"
        if isinstance(said, Order) and said.release:
            self.signed.setdefault((address, said.release.digest), []).append(len(self.wire))
        if self.maybe(LOST):
            return []
        return [
            self.chance.expovariate(0.2) if self.maybe(LATE) else 0.05
            for _ in range(1 + self.maybe(DOUBLED))
        ]

    def inject(self, message):
        self._deliver(virtual.Received(message.topic, message.payload))


class Mortal:
    """Loses power just before or just after any write, and comes back with a wrong clock."""

    alive = True
    partitioned = False

    def feed(self, event):
        if self.alive:
            with contextlib.suppress(PowerCutError):
                super().feed(event)

    def _ring(self, alarm):
        """As a real shell, it does not wake a core that has put its alarm off."""
        if alarm == self._alarm and self.alive and self.core.wake_at > self.now:
            self._alarm = math.inf
            virtual.Host.settle(self)
        else:
            super()._ring(alarm)

    def risk(self):
        if self.world.maybe(POWER_CUT):
            self.crash()
            raise PowerCutError

    def crash(self):
        if self.alive:
            self.alive = False
            self.subscribe(None)
            self.world.after(self.world.chance.expovariate(0.2), self.reboot)

    def reboot(self):
        self.alive, self.partitioned = True, False
        self.clock_error = self.world.chance.choice([0, 0, 3600, YEAR, 1000 - virtual.START])
        self.start()

    def apply(self, effect):
        if isinstance(effect, Save):
            self.risk()
            before, self.written = self.store.rows.copy(), effect.writes
            super().apply(effect)
            self.audit(before, self.store.rows)
            self.risk()
        else:
            super().apply(effect)


class Aggregator(Mortal, virtual.AggregatorHost):
    def __init__(self, world, job):
        super().__init__(world, job)
        self.means, self.fates, self.made_in = {}, {}, {}
        self.round = 0
        self.edits = []
        """Data settings still to come, each with the round that it waits for."""
        self.secrets = [self.secret]
        """A rotation writes the next key to disk before it changes the records."""

    def start(self):
        keys = stored_keys(self.records)
        self.secret = next(x for x in self.secrets if not keys or Signer(x).public == keys.key)
        super().start()

    def feed(self, event):
        super().feed(event)
        if self.edits and self.edits[0][0] <= self.round:
            edit = functools.partial(self.edit, self.edits.pop(0)[1])
            self.world.after(self.world.chance.choice([0, 0, 1, 10]), edit)

    def edit(self, data, rounds=None):
        """If it is down, it reads the edited file when it starts."""
        self.world.injected["edit of the data settings"] += data != self.job.data
        train = replace(self.job.train, rounds=rounds or self.job.train.rounds)
        self.job = replace(self.job, data=data, train=train)
        self.feed(Edited(self.job))

    def audit(self, before, after):
        if before.get("progress") != after.get("progress"):
            progress = msgspec.msgpack.decode(after["progress"], type=Progress)
            if progress.round != self.round:
                assert progress.round == self.round + 1, "a round was skipped or undone"
                self.round = self.made_in[progress.head] = progress.round
                self.means[self.round] = from_bytes(after[VELOCITY])
        for key in self.written:
            if not (key.startswith("participant/") and key in before and key in after):
                continue
            was, now = (msgspec.msgpack.decode(rows[key]) for rows in (before, after))
            for count, fate in (("discarded", None), ("merged", self.round)):
                fates = self.fates.setdefault(now["address"], [])
                fates += [fate] * (now.get(count, 0) - was.get(count, 0))

    def partition(self, down):
        if self.alive and down == bool(self.subscribed):
            self.subscribe(None if down else "aggregator")
            self.feed(Disconnected() if down else Connected())


class Device(Mortal, virtual.DeviceHost):
    work = change = None
    installed_at = 0
    was_late = False

    def wanted_topic(self):
        return None if self.partitioned or self.forgotten else super().wanted_topic()

    def partition(self, down):
        self.partitioned = down
        self.feed(Tick())

    def finish(self, owner, work):
        if owner is self.core and isinstance(work, Fit) and work.owner == 0:
            self.work = work
        if isinstance(work, Assess) and work.owner == 0:
            for model in (x for x in (work.model, work.rival) if x and len(x.weights)):
                self.world.scored.append((weights_id(model.weights), model.revision.data))
        if self.alive:
            with contextlib.suppress(PowerCutError):
                super().finish(owner, work)

    def feed(self, event):
        if isinstance(event, ForJob) and isinstance(event.event, Change) and event.owner == 0:
            self.change = event.event
        super().feed(event)

    def swap(self, job, model):
        self.risk()
        digest = hashlib.sha256(model).digest() if model else b""
        assert (self.core.session.address, digest) in self.world.signed, "an unsigned model ran"
        super().swap(job, model)
        self.risk()

    def audit(self, before, after):
        if 0 not in self.core.jobs.runs or self.forgotten or not self.written.keys() & _AUDITED:
            return
        before, after = (
            {key.removeprefix("job/0/"): row for key, row in rows.items()}
            for rows in (before, after)
        )
        codec, address = self.core.run.models.revisions.codec, self.core.session.address
        old, new = (from_bytes(r["residual"]) if "residual" in r else 0 for r in (before, after))
        if "payload" in after and "payload" not in before:
            asked, change, sent = self.work.instruction, self.change, codec.decode(after["payload"])
            restart = (
                msgspec.msgpack.decode(before["outbox"])["restart"] if "outbox" in before else 0
            )
            owed = change.delta + (old if restart == asked.restart else 0)
            np.testing.assert_allclose(sent + new, owed, atol=1e-5, err_msg="training was lost")
            self.pending = address, 0, asked.id
            assert self.pending not in self.world.updates, "a round was trained twice"
            self.world.updates[self.pending] = sent, change.examples, asked.round
            self.world.trained_with[self.pending] = self.work.model.revision.data
        elif "payload" in before and "payload" not in after:
            late = self.world.verdicts[self.pending] is Verdict.RETURNED
            owed = old + late * codec.decode(before["payload"])
            owed, self.was_late = owed * (0.5 if late and self.was_late else 1), late
            np.testing.assert_allclose(new, owed, atol=1e-5, err_msg="a late update was lost")
        if before.get("releases") != after.get("releases"):
            orders = self.world.signed[address, self.core.run.release.live.digest]
            later = [at for at in orders if at > self.installed_at]
            assert later, "a replayed order changed the release"
            self.installed_at = later[0]


def _meddle(world, aggregator, devices, act=None, replays=20):
    """One act of the weather, an operator, or a stranger on the broker."""
    chance = world.chance
    host = chance.choice([aggregator, *devices])
    act, struck = act or chance.choice([*MEDDLING, "replay"]), host.alive
    if act == "partition":
        host.partition(True)
        world.after(chance.expovariate(0.05), lambda: host.partition(False))
    elif act == "crash":
        host.crash()
    elif act == "clock jump":  # A running core's clock is monotonic, so it can only leap ahead.
        host.clock_error += chance.choice([30, 3600, YEAR])
        host.feed(Tick())
    elif act == "replay":
        struck = bool(world.wire)
        for message in chance.sample(world.wire, min(replays, len(world.wire))):
            world.inject(message)
    elif act == "forged order":
        struck = _forge(world, chance.choice(devices))
    else:
        struck = aggregator.alive
        aggregator.feed(Request("storm", Rollback(chance.choice([None, 1]), chance.random() < 0.7)))
        aggregator.feed(Request("storm", Unpin()))
    world.injected[act] += struck


def _forge(world, device):
    """An order that is right in all but its seal and its release's signature."""
    models = device.core.run.models
    trained = [each for each in models.ids if len(models.weights(each))]
    if device.alive and models.revisions.first and trained:
        weights, metadata = trained[-1], {"forged": "yes"}
        model = models.revisions.first.render(models.weights(weights), 99, metadata)
        release = Release(99, weights, hashlib.sha256(model).digest(), metadata)
        order = Order(10**6, device.core.session._boot, 0, release=release)
        topic = device.core.session.inbox
        world.inject(Publish(topic, forge(topic, order)))
        return True
    return False


def _dataset(folder, job):
    key = folder, repr(job.data)
    if key not in _datasets:
        _datasets[key] = open_dataset(folder, job)
        _datasets[key].close = lambda: None  # Every device and seed shares it.
        _datasets[key].refresh = functools.cache(_datasets[key].refresh)  # The logs never grow.
    return _datasets[key]
