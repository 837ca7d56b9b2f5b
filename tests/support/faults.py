"""Runs the real cores through a storm of faults that a seed fixes, and checks what must hold.

The checks use only what crossed the wire and what reached a disk, never a core's own beliefs.
"""

import contextlib
import functools
import hashlib
import random
from unittest import mock

import msgspec
import numpy as np
from msgspec.structs import replace

from aggregator.build import try_to_build
from aggregator.controls import Request, Rollback, Unpin
from aggregator.core import Edited
from aggregator.fleet.keys import stored_keys
from aggregator.jobs.records import Progress
from aggregator.jobs.releases import ReleaseRecord
from aggregator.monitoring.lineage import read_model
from aggregator.monitoring.status import read_status
from covey.algorithms.algorithm import Change
from covey.codec import from_bytes, weights_id
from covey.datasets import open_dataset
from covey.events import Connected, Disconnected, Publish, Save, Tick
from covey.job.data import Data
from covey.predictor import metadata_of
from covey.wire import chunks
from covey.wire.envelope import Signer
from covey.wire.messages import Order, Release, Verdict
from covey.wire.topics import parse
from edge_agent.jobs.runtime import Runtime
from edge_agent.jobs.work import Assess, Fit, ForJob
from edge_agent.session.identity import Identity
from simulations import virtual
from support.logs import make_job
from support.operator import Operator
from support.wiretap import OpenWorld, forge

STORM_SECONDS = 300
YEAR = 365 * 86400
VELOCITY = "algorithm/velocity"  # With no momentum, it is the last round's mean update.
# More than a device keeps revisions for. Each leaves the logs readable.
DATA_EDITS = (
    {"stride": 2},
    {"stride": 8},
    {"period": 0.2},
    {"held_out": 0.4},
    {"missing": (-999.0,)},
    {"aliases": {"flow": "Flow_lpm"}},
    {"gap": 5.0},
    {"period": 0.3, "stride": 3},
)
_build = functools.lru_cache(maxsize=64)(lambda key: try_to_build(key.effect, 1))
_runtime = Runtime()
_datasets = {}


class _SamePlan:
    """Compiling is the slowest step, and most seeds ask for the same plan."""

    def __init__(self, effect):
        self.effect = effect
        self._key = repr(effect)

    def __hash__(self):
        return hash(self._key)

    def __eq__(self, other):
        return self._key == other._key


class PowerCutError(Exception):
    pass


class Storm(OpenWorld):
    def __init__(self, seed):
        super().__init__(0)
        self.chance = chance = random.Random(seed)
        self.loss, self.copies, self.lateness = (chance.choice([0, 0.05, 0.25]) for _ in range(3))
        self.crashes = chance.choice([0, 0.01, 0.05])
        self.raging = True
        self.wire = []
        self.verdicts = {}
        self.signed = {}
        self.updates = {}
        self.trained_with = {}
        """The data settings of each update."""
        self.scored = []
        """The weights and data settings of each model that a device scored."""

    def maybe(self, probability):
        return self.raging and self.chance.random() < probability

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
        count = 0 if self.maybe(self.loss) else 2 if self.maybe(self.copies) else 1
        return [
            self.chance.expovariate(0.2) if self.maybe(self.lateness) else 0.05
            for _ in range(count)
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

    def risk(self):
        if self.world.maybe(self.world.crashes):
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
            before = dict(self.store.rows)
            super().apply(effect)
            self.audit(before, self.store.rows)
            self.risk()
        else:
            super().apply(effect)


class Aggregator(Mortal, virtual.AggregatorHost):
    def __init__(self, world, job):
        super().__init__(world, job)
        self.means, self.fates, self.made_in = {}, {}, {}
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
        if self.edits and self.edits[0][0] <= len(self.means):
            edit = functools.partial(self.edit, self.edits.pop(0)[1])
            self.world.after(self.world.chance.choice([0, 0, 1, 10]), edit)

    def edit(self, data):
        """If it is down, it reads the edited file when it starts."""
        self.job = replace(self.job, data=data)
        self.feed(Edited(self.job))

    def audit(self, before, after):
        old, new = (
            msgspec.msgpack.decode(r["progress"], type=Progress).round if "progress" in r else 0
            for r in (before, after)
        )
        if new != old:
            assert new == old + 1, "a round was skipped or undone"
            self.means[new] = from_bytes(after[VELOCITY])
            self.made_in[msgspec.msgpack.decode(after["progress"], type=Progress).head] = new
        for key in [key for key in after if key.startswith("participant/") and key in before]:
            was, now = (msgspec.msgpack.decode(rows[key]) for rows in (before, after))
            for count, fate in (("discarded", None), ("merged", new)):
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
        before, after = (
            {key.removeprefix("job/0/"): row for key, row in rows.items()}
            for rows in (before, after)
        )
        if 0 not in self.core.jobs.runs or self.forgotten:
            return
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


def _meddle(world, aggregator, devices):
    """One act of the weather, an operator, or a stranger on the broker."""
    chance = world.chance
    host = chance.choice([aggregator, *devices])
    act = chance.choice(["partition", "crash", "jump", "replay", "replay", "forge", "operator"])
    if act == "partition":
        host.partition(True)
        world.after(chance.expovariate(0.05), lambda: host.partition(False))
    elif act == "crash":
        host.crash()
    elif act == "jump":  # A running core's clock is monotonic, so it can only leap ahead.
        host.clock_error += chance.choice([30, 3600, YEAR])
        host.feed(Tick())
    elif act == "replay":
        for message in chance.sample(world.wire, min(20, len(world.wire))):
            world.inject(message)
    elif act == "forge":
        _forge(world, chance.choice(devices))
    else:
        aggregator.feed(Request("storm", Rollback(chance.choice([None, 1]), chance.random() < 0.7)))
        aggregator.feed(Request("storm", Unpin()))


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


def _dataset(folder, job):
    key = folder, repr(job.data)
    if key not in _datasets:
        _datasets[key] = open_dataset(folder, job)
        _datasets[key].close = lambda: None  # Every device and seed shares it.
        _datasets[key].refresh = functools.cache(_datasets[key].refresh)  # The logs never grow.
    return _datasets[key]


def _plan_edits(chance, job):
    """None, a few, or one in nearly every round. Some go back to an earlier value."""
    count = chance.choice([0, 2, 4, job.train.rounds + 2])
    fresh = [replace(job.data, **each) for each in chance.sample(DATA_EDITS, len(DATA_EDITS))]
    values = [job.data]
    for _ in range(count):
        earlier = [each for each in values if each != values[-1]]
        back = earlier and (not fresh or chance.random() < 0.3)
        values.append(chance.choice(earlier) if back else fresh.pop())
    rounds = sorted(chance.randint(0, job.train.rounds) for _ in range(count))
    return list(zip(rounds, values[1:], strict=True))


def weather(seed, logs):
    """Raises AssertionError, naming the seed, if a promise is broken. Returns the final status."""
    world = Storm(seed)
    chance = world.chance
    job = make_job(
        "aggregate.momentum=0",
        "train.deadline=40",
        f"train.interval={chance.choice([0, 0, 25])}",
        chance.choice(["train.quorum=1", "train.quorum=0.6", "aggregate.mode=async"]),
        f"train.selection={chance.choice(['random', 'fair'])}",
        f"train.devices_per_round={chance.choice([2, 3])}",
        f"link.disconnect={chance.choice(['false', 'false', 'true'])}",
        "link.heartbeat=200",
        "train.steps=2",
        "compression.update_bytes=48",
        "compression.step_bytes=48",
        f"release.every={chance.choice([1, 2])}",
        f"release.soak={chance.choice([0, 15])}",
        rounds=chance.choice([6, 6, 12]),
    )
    small = chance.random() < 0.25  # Then every update, step and revision travels in chunks.
    with (
        mock.patch.multiple(chunks, INLINE_BYTES=30 if small else 8192, CHUNK_BYTES=256),
        mock.patch.object(virtual, "try_to_build", lambda effect, _: _build(_SamePlan(effect))),
    ):
        try:
            return _run(world, job, logs)
        except Exception as error:
            raise AssertionError(f"fault seed {seed} failed: {error}") from error


def _run(world, job, logs):
    aggregator, world.raging = Aggregator(world, job), False
    aggregator.edits = _plan_edits(world.chance, job)
    aggregator.start()
    world.raging, devices, folders = True, [], sorted(logs.iterdir())
    operator = Operator(world, aggregator, devices)

    def join(name, folder):
        identity = Identity(name, world.secret(name), aggregator.token())
        devices.append(Device(world, identity, functools.partial(_dataset, folder), _runtime))
        devices[-1].work_seconds = world.chance.choice([0.5, 3, 10])
        devices[-1].start()

    for folder in folders:
        join(folder.name, folder)
    if world.chance.random() < 0.5:
        world.after(world.chance.uniform(0, STORM_SECONDS), lambda: join("late", folders[0]))
    for _ in range(world.chance.randrange(40)):
        when = world.chance.uniform(0, STORM_SECONDS) * world.chance.random()
        world.after(when, lambda: _meddle(world, aggregator, devices))
    for _ in range(world.chance.choice([0, 4, 12])):
        world.after(world.chance.uniform(0, STORM_SECONDS), operator.act)
    world.run(lambda: False, STORM_SECONDS)
    world.raging = False
    world.run(lambda: aggregator.alive)
    operator.renew_tokens()

    def follows(host):
        wanted = {x.number: x.releases.live for x in aggregator.core.runs.values()}
        held = host.core.jobs.runs
        return (
            wanted.keys() == held.keys()
            and host.identity.trusted.token.key == aggregator.core.fleet.keys.key
            and all(
                run.outbox.answer is None
                and run.release.live.number == (wanted[n].number if wanted[n] else 0)
                and not run.release.installing
                for n, run in held.items()
            )
        )

    def settled():
        return (
            all(host.alive for host in (aggregator, *devices))
            and aggregator.core.done
            and all(host.forgotten or follows(host) for host in devices)
            and all(host.forgotten for host in operator.forgotten)
        )

    finished = world.run(settled, 6000)
    status = read_status(aggregator.records, running=True)
    assert finished and status.round == aggregator.core.run.settings.last_round, (
        f"the fleet did not finish: {status}"
    )
    operator.check()
    gone = {host.core.session.address for host in operator.forgotten}
    _check_revisions(world, aggregator, _check_merges(world, aggregator, gone))
    return status


def _check_merges(world, aggregator, forgotten):
    """Each accepted update has one fate, and each merge is the mean of those that it took.

    Returns the updates that each round took, as keys of `world.updates`.
    """
    accepted, taken = {}, {}
    for update in sorted(world.updates):
        verdict = world.verdicts.get(update) if update[0] in forgotten else world.verdicts[update]
        if verdict is Verdict.ACCEPTED:
            accepted.setdefault(update[0], []).append(update)
    for address in accepted.keys() | aggregator.fates.keys():
        updates, fates = accepted.get(address, []), aggregator.fates.get(address, [])
        if address in forgotten and len(updates) == len(fates) + 1:
            updates.pop()  # It was erased before its round closed.
        assert len(updates) == len(fates), "an update was not merged once"
        for update, round in zip(updates, fates, strict=True):
            taken.setdefault(round, []).append(update)
    for round, mean in aggregator.means.items():
        merged = (world.updates[each] for each in taken[round])
        changes, examples, begun = map(np.array, zip(*merged, strict=True))
        norms = np.linalg.norm(changes, axis=1, keepdims=True)
        capped = changes * np.minimum(1, 10 * np.quantile(norms, 0.5, method="lower") / norms)
        np.testing.assert_allclose(
            mean,
            np.average(capped / np.sqrt(1 + round - begun)[:, None], 0, examples),
            atol=1e-6,
            err_msg="an update was not merged once",
        )
    return taken


def _check_revisions(world, aggregator, taken):
    """Weights are scored and exported with the data settings of the last updates in them."""

    def trained_with(weights):
        first, *others = (world.trained_with[each] for each in taken[aggregator.made_in[weights]])
        assert all(each == first for each in others), "a round mixed two revisions"
        return first

    for weights, data in world.scored:
        assert data == trained_with(weights), "a model was scored with another's settings"
    for entry in aggregator.records.each("entry/", ReleaseRecord):
        if entry.release and not entry.proposed:
            metadata = metadata_of(read_model(aggregator.records, entry.number))
            data = msgspec.json.decode(metadata["covey.data"], type=Data)
            assert data == trained_with(entry.weights), "a release has another's settings"
