"""Seeded schedules of faults for the real cores, and what must hold once the faults stop.

A *storm* is a long schedule: a new fleet, and five minutes of every kind of fault. A *squall* is a
short one: a round with its gate and release, a few faults, and made-up updates and scores. Squalls
come in series, in which each meets the fleet that the last one left, so one that fails is replayed
from the start of its series.
"""

import contextlib
import functools
import itertools
from unittest import mock

import msgspec
import numpy as np
import onnx
from msgspec.structs import replace

from aggregator.build import try_to_build
from aggregator.jobs.releases import ReleaseRecord
from aggregator.jobs.settings import revises
from aggregator.monitoring.lineage import read_model
from aggregator.monitoring.status import read_status
from covey.job.data import Data
from covey.wire import chunks
from covey.wire.messages import Verdict
from edge_agent.session.identity import Identity
from simulations import virtual
from support.faults import (
    DOUBLED,
    LATE,
    LOST,
    MEDDLING,
    POWER_CUT,
    STORM_SECONDS,
    Aggregator,
    Device,
    Storm,
    _dataset,
    _meddle,
    _runtime,
)
from support.logs import make_job
from support.operator import Operator
from support.quick_work import quick_work

SERIES = 50
SQUALL_EVENTS = 25
"""About as many as a round, its gate and its release take."""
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


class _SamePlan:
    """Compiling is the slowest step, and most seeds ask for the same plan."""

    def __init__(self, effect):
        self.effect = effect
        self._key = repr(effect)

    def __hash__(self):
        return hash(self._key)

    def __eq__(self, other):
        return self._key == other._key


class StormyFleet:
    """An aggregator, its devices and its operator, with a job that the seed chooses."""

    def __init__(self, world, logs, devices, rounds):
        self.world, chance = world, world.chance
        self.job = make_job(
            "aggregate.momentum=0",
            "train.deadline=40",
            f"train.interval={chance.choice([0, 0, 25])}",
            chance.choice(["train.quorum=1", "train.quorum=0.5", "aggregate.mode=async"]),
            f"train.selection={chance.choice(['random', 'fair'])}",
            f"train.devices_per_round={chance.choice([2, 3])}",
            f"link.disconnect={chance.choice(['false', 'false', 'true'])}",
            "link.heartbeat=200",
            "train.steps=2",
            "compression.update_bytes=48",
            "compression.step_bytes=48",
            f"release.every={chance.choice([1, 2])}",
            f"release.soak={chance.choice([0, 15])}",
            rounds=rounds,
            devices=devices,
        )
        self.aggregator, self.devices = Aggregator(world, self.job), []
        self.operator = Operator(world, self.aggregator, self.devices)
        self._folders, self._checked = sorted(logs.iterdir())[:devices], set()

    @contextlib.contextmanager
    def running(self):
        small = self.world.chance.random() < 0.25  # Then all but the least travels in chunks.
        with (
            mock.patch.multiple(chunks, INLINE_BYTES=30 if small else 8192, CHUNK_BYTES=256),
            mock.patch.object(virtual, "try_to_build", lambda effect, _: _build(_SamePlan(effect))),
        ):
            self.world.raging = False
            self.aggregator.start()
            self.world.raging = True
            for folder in self._folders:
                self._join(folder.name, folder)
            yield

    def _join(self, name, folder):
        identity = Identity(name, self.world.secret(name), self.aggregator.token())
        device = Device(self.world, identity, functools.partial(_dataset, folder), _runtime)
        device.work_seconds = self.world.chance.choice([0.5, 3, 10])
        self.devices.append(device)
        device.start()

    def join_late(self):
        if len(self.devices) == len(self._folders):
            self.world.injected["late device"] += 1
            self._join("late", self._folders[0])

    def meddle(self, *how):
        _meddle(self.world, self.aggregator, self.devices, *how)

    def edit(self):
        """A revision gives a finished job all its rounds again, so this leaves it only one."""
        job = self.aggregator.job
        data = replace(self.job.data, **self.world.chance.choice([{}, *DATA_EDITS]))
        self.aggregator.edit(data, 1 if revises(job, replace(job, data=data)) else None)

    def _follows(self, host):
        core, held = self.aggregator.core, host.core.jobs.runs
        wanted = {x.number: x.releases.live for x in core.runs.values()}
        return (
            wanted.keys() == held.keys()
            and host.identity.trusted.token.key == core.fleet.keys.key
            and all(
                run.outbox.answer is None
                and run.release.live.number == (wanted[n].number if wanted[n] else 0)
                and not run.release.installing
                for n, run in held.items()
            )
        )

    def is_settled(self):
        return (
            self.aggregator.core.done
            and all(host.alive for host in (self.aggregator, *self.devices))
            and all(host.forgotten or self._follows(host) for host in self.devices)
            and all(host.forgotten for host in self.operator.forgotten)
        )

    def check(self):
        """Stop the faults. The fleet must then finish, and have kept every promise."""
        world, aggregator = self.world, self.aggregator
        world.raging = False
        world.run(lambda: aggregator.alive)
        self.operator.renew_tokens()
        finished = world.run(self.is_settled, 6000)
        assert finished and aggregator.round == aggregator.core.run.settings.last_round, (
            f"the fleet did not finish: {read_status(aggregator.records, running=True)}"
        )
        self.operator.check()
        gone = {host.core.session.address for host in self.operator.forgotten}
        _check_revisions(world, aggregator, _check_merges(world, aggregator, gone), self._checked)


@contextlib.contextmanager
def _named(schedule):
    try:
        yield
    except Exception as error:
        raise AssertionError(f"{schedule} failed: {error}") from error


def storm(seed, logs):
    """Returns the faults that struck, by kind. Raises AssertionError if a promise is broken."""
    world = Storm(seed)
    chance = world.chance
    fleet = StormyFleet(world, logs, devices=3, rounds=chance.choice([6, 6, 12]))
    fleet.aggregator.edits = _plan_edits(chance, fleet.job)
    with _named(f"storm {seed}"), fleet.running():
        if chance.random() < 0.5:
            world.after(chance.uniform(0, STORM_SECONDS), fleet.join_late)
        for _ in range(chance.randrange(40)):
            world.after(chance.uniform(0, STORM_SECONDS) * chance.random(), fleet.meddle)
        for _ in range(chance.choice([0, 4, 12])):
            world.after(chance.uniform(0, STORM_SECONDS), fleet.operator.act)
        world.run(lambda: False, STORM_SECONDS)
        fleet.check()
        assert read_status(fleet.aggregator.records, running=True).round == fleet.aggregator.round
    return +world.injected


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


def squalls(seeds, logs):
    """As `storm`, but yields for each of a range of seeds. The first also enrols the fleet."""
    world = Storm(f"series {seeds.start}")
    fleet = StormyFleet(world, logs, devices=2, rounds=1)
    with fleet.running(), quick_work():
        for seed in seeds:
            world.chance.seed(seed)
            with _named(f"squall {seed}, the last of {seeds.start}:{seed + 1},"):
                _squall(fleet)
                while not world.injected.total():  # The fleet was done before a fault struck.
                    _squall(fleet)
            yield +world.injected
            world.injected.clear()


def _squall(fleet):
    world, aggregator, chance = fleet.world, fleet.aggregator, fleet.world.chance
    odds = [{}, {LOST: 0.12}, {DOUBLED: 0.12}, {LATE: 0.12}, {POWER_CUT: 0.04}]
    world.odds, world.raging = chance.choice(odds), True
    acts = {functools.partial(fleet.meddle, act, 3): 10 for act in MEDDLING}
    acts |= {fleet.edit: 4, fleet.operator.act: 5, fleet.join_late: 1}
    planned = chance.choices(
        [*acts], acts.values(), k=chance.choice([0, 1, 1, 2]) or not world.odds
    )
    due = dict(zip(chance.sample(range(SQUALL_EVENTS), len(planned)), planned, strict=True))
    if aggregator.round:  # The job is done, and gets one round more.
        aggregator.edit(aggregator.job.data, aggregator.job.train.rounds + 1)
    events = itertools.count()

    def is_over():
        if act := due.pop(event := next(events), None):
            act()
        return event >= SQUALL_EVENTS or fleet.is_settled()

    world.run(is_over, STORM_SECONDS)
    fleet.check()


def _check_merges(world, aggregator, forgotten):
    """Each accepted update has one fate, and each merge is the mean of those that it took.

    Returns the updates that each round took, as keys of `world.updates`.
    """
    accepted, taken = {}, {}
    for update in sorted(world.updates):
        # A device that is forgotten may never get the receipt for its last update.
        unsettled = update[0] in forgotten and update not in world.verdicts
        if unsettled or world.verdicts[update] is Verdict.ACCEPTED:
            accepted.setdefault(update[0], []).append(update)
    for address in accepted.keys() | aggregator.fates.keys():
        updates, fates = accepted.get(address, []), aggregator.fates.get(address, [])
        if address in forgotten and len(updates) == len(fates) + 1:
            updates.pop()  # It was erased before its round closed.
        assert len(updates) == len(fates), "an update was not merged once"
        for update, round in zip(updates, fates, strict=True):
            taken.setdefault(round, []).append(update)
    while aggregator.means:
        round, mean = aggregator.means.popitem()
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


def _check_revisions(world, aggregator, taken, checked):
    """Weights are scored and exported with the data settings of the last updates in them."""

    def trained_with(weights):
        first, *others = (world.trained_with[each] for each in taken[aggregator.made_in[weights]])
        assert all(each == first for each in others), "a round mixed two revisions"
        return first

    while world.scored:
        weights, data = world.scored.pop()
        assert data == trained_with(weights), "a model was scored with another's settings"
    for entry in aggregator.records.each("entry/", ReleaseRecord):
        if entry.release and not entry.proposed and entry.release.digest not in checked:
            checked.add(entry.release.digest)
            model = onnx.load_from_string(read_model(aggregator.records, entry.number))
            metadata = {each.key: each.value for each in model.metadata_props}
            data = msgspec.json.decode(metadata["covey.data"], type=Data)
            assert data == trained_with(entry.weights), "a release has another's settings"
