"""A device under a scenario's conditions. While it is idle, its state may lie on disk."""

import dataclasses
import math
import pickle
import random
from collections import OrderedDict
from functools import partial

from aggregator import core as aggregator
from covey.events import Overhead, Publish, Received, Save, Tick, ToSite
from covey.wire import cost
from covey.wire.peers import BEACON, DIRECT
from edge_agent import core as agent
from edge_agent.core import Agent
from edge_agent.jobs.work import Dropped, Fit, ForJob, Work
from edge_agent.session.identity import Identity
from edge_agent.session.session import Forgotten
from simulations.engine.network import Network
from simulations.engine.pickling import ReplayedRandom, SwapPickler
from simulations.engine.scheduler import WorkItem, WorkScheduler
from simulations.engine.storage import BlobStore, DeviceDisk
from simulations.engine.worker import Age, ScenarioDataset, SimulatedWorker, WorkerResources
from simulations.fleet.distortions import corrupted
from simulations.fleet.scenario import Conditions
from simulations.virtual import START, WORK_SECONDS, AgentHost

RESIDENT_DEVICES = 16_384
DAY = 86400.0
_DROPOUT_SECONDS = 600.0


class DeviceEnvironment:
    """What all the devices of a run share. It swaps the longest idle out to disk."""

    def __init__(
        self, world: Network, resources: WorkerResources, scheduler: WorkScheduler, blobs: BlobStore
    ) -> None:
        self.world, self.resources, self.scheduler, self.blobs = world, resources, scheduler, blobs
        self.pickler = SwapPickler(
            world.memo, world.scheme, world.scheme.cipher, resources, resources.runtime, blobs
        )
        self.resident: OrderedDict[SimulatedDevice, None] = OrderedDict()

    def touch(self, device: "SimulatedDevice") -> None:
        """Have the device in memory, as the one most recently used."""
        if device in self.resident:
            self.resident.move_to_end(device)
            return
        device.swap_in()
        self.resident[device] = None
        if len(self.resident) > RESIDENT_DEVICES:
            for _ in range(1 + RESIDENT_DEVICES // 16):  # Many in a row take less time each.
                self.resident.popitem(last=False)[0].swap_out()


class SimulatedDevice(AgentHost):
    """The production agent, with the link, speed, hours and faults of its `Conditions`."""

    world: Network

    def __init__(
        self, env: DeviceEnvironment, name: str, index: int, conditions: Conditions
    ) -> None:
        """`index` says which of the fleet's datasets is its own."""
        super().__init__(env.world, DeviceDisk(env.blobs))
        self.name, self.index, self.conditions, self._env = name, index, conditions, env
        self.worker = SimulatedWorker(name, self.dataset(honest=False), env.resources)
        self.pending: WorkItem | None = None
        self.billed = self.direct = 0
        """What a carrier bills, and the bytes that it has sent to other devices."""
        self.site = conditions.tags.get("site", "")
        self.gone = False
        self._swapped: int | None = None
        self._outages = 0
        self._seconds = _drawn(conditions.work_seconds, self.world.chance)

    @property
    def days(self) -> float:
        return (self.world.now - START) / DAY

    def dataset(self, *, honest: bool) -> ScenarioDataset:
        """Its windows as they are now. If `honest`, with true labels whatever its fault."""
        flips = self.conditions.fault == "flip_labels" and not honest
        resources, drift = self._env.resources, self.conditions.drift
        return ScenarioDataset(resources, self.index, Age(self.days), drift, flips)

    def start(self, identity: Identity) -> None:
        self._boot(identity)
        self.world.attach(self.core.session.address, self.conditions.link)
        if self.conditions.hours_per_day < 24:
            day_start = self.world.now - self.world.chance.uniform(0, DAY)
            self._outages += day_start + 3600 * self.conditions.hours_per_day <= self.world.now
            self._begin_day(day_start)
        self.feed(Tick())

    def allow_uploads(self) -> None:
        """As its owner would: by starting the agent again, with the flag."""
        if self.gone:
            return
        self._env.touch(self)
        if not self._identity.may_upload:
            trust = self.core.trust.trust
            self._boot(dataclasses.replace(self._identity, may_upload=True, trust=trust), "again")
            self.subscribe(None)
            self.feed(Tick())

    def _boot(self, identity: Identity, seed: str = "") -> None:
        chance = ReplayedRandom(f"{self.world.seed} {self.name}{seed}")
        scheme, memo, self._identity = self.world.scheme, self.world.memo, identity
        self.core = Agent(identity, self.store, chance, self.now, scheme=scheme, memo=memo)

    def feed(self, event: aggregator.Event | agent.Event) -> None:
        if self.gone:
            return
        self._env.touch(self)
        if isinstance(event, Received):
            self.billed += cost.billed_publish(event.topic, len(event.payload))
        elif isinstance(event, Overhead):
            self.billed += event.billed
        super().feed(event)

    def apply(self, effect: aggregator.Effect | agent.Effect) -> None:
        if isinstance(effect, Save):  # Most are.
            self.store.apply(effect)
            return
        if isinstance(effect, Work):
            self._begin(effect)
        elif isinstance(effect, Dropped):
            self._drop(effect.owner)
        elif isinstance(effect, Forgotten):
            erased = self.core.session.enrolment.request(erased=True)
            self.world.after(0, self.leave)
            self.world.after(WORK_SECONDS, partial(self.world.publish, erased))
        elif isinstance(effect, Publish) and self.subscribed:
            self.billed += cost.billed_publish(effect.topic, len(effect.payload))
        said = effect.message if isinstance(effect, ToSite) else effect
        if isinstance(said, Publish) and said.payload[:1] in (DIRECT, BEACON):
            self.direct += cost.publish_bytes(said.topic, len(said.payload))
        super().apply(effect)

    def _begin(self, work: Work) -> None:
        item, training = self._env.scheduler.submit(self, work, self.days), isinstance(work, Fit)
        seconds = self._seconds if training else min(self._seconds, WORK_SECONDS)
        self.world.after(seconds, partial(self._finish, item, work.owner))
        dropout = self.conditions.dropout
        if training and dropout and self.world.chance.random() < dropout:
            self.world.after(0, partial(self._outage, 1))
            self.world.after(_DROPOUT_SECONDS, partial(self._outage, -1))

    def _finish(self, item: WorkItem, job: int) -> None:
        self.feed(ForJob(job, corrupted(self._env.scheduler.collect(item), self.conditions.fault)))

    def _drop(self, job: int | None = None) -> None:
        if self.pending:
            self._env.scheduler.collect(self.pending)
        self.worker.drop(job)

    def wanted_topic(self) -> str | None:
        return None if self._outages else super().wanted_topic()

    def _outage(self, change: int) -> None:
        self._outages += change
        self.feed(Tick())

    def on_round(self, round: int) -> None:
        """The fleet has merged that round."""
        if self.conditions.outage_hours and round == self.conditions.outage_after:
            self.world.after(WORK_SECONDS / 2, partial(self._outage, 1))
            self.world.after(3600 * self.conditions.outage_hours, partial(self._outage, -1))

    def _begin_day(self, day_start: float) -> None:
        """Its link is up for `hours_per_day` from `day_start`, which differs between devices."""
        if not self.gone:
            if (day_end := day_start + 3600 * self.conditions.hours_per_day) > self.world.now:
                self.world.at(day_end, partial(self._outage, 1))
            self.world.at(day_start + DAY, partial(self._outage, -1))
            self.world.at(day_start + DAY, partial(self._begin_day, day_start + DAY))

    def leave(self) -> None:
        """Leave the fleet for good, without telling the aggregator."""
        if self.gone:
            return
        self._env.touch(self)
        self._drop()
        self.subscribe(None)
        self.subscribe_at_site(())
        assert isinstance(self.store, DeviceDisk)
        self.store.wipe()
        self.gone = True
        del self._env.resident[self], self.core, self.worker, self.store

    def swap_out(self) -> None:
        if self.pending:
            self._env.scheduler.collect(self.pending)
        try:
            packed = self._env.pickler.pack((self.core, self.worker, self.store, self._identity))
        except (pickle.PicklingError, TypeError, AttributeError):
            return  # It holds what can't be pickled, such as a key in OpenSSL, so it stays.
        self._swapped = self._env.blobs.file.write(packed)
        del self.core, self.worker, self.store, self._identity

    def swap_in(self) -> None:
        if self._swapped is not None:
            file = self._env.blobs.file
            state = self._env.pickler.unpack(file.read(self._swapped))
            file.free(self._swapped)
            self.core, self.worker, self.store, self._identity = state
            self._swapped = None


def _drawn(ends: tuple[float, float], chance: random.Random) -> float:
    """A value in the range, evenly over its logarithm, as hardware generations are spread."""
    return ends[0] if ends[0] == ends[1] else math.exp(chance.uniform(*map(math.log, ends)))
