"""One run of a job in virtual time, from enrolment to its last release."""

import gc
import math
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial

from msgspec.structs import replace

from aggregator import core as aggregator
from aggregator.jobs.uploads import UNWANTED, UNWRITTEN, UploadsArrived
from aggregator.monitoring.status import Status, read_status
from covey.algorithms import algorithm_of, has_personal_models
from covey.compiler.plan import check_architecture
from covey.errors import CoveyError, InputError
from covey.events import Notice, Save
from covey.job import Job
from covey.job.traits import Trait
from covey.stages.rules import check_rule
from covey.wire.envelope import ED25519
from edge_agent import core as agent
from edge_agent.jobs.releases import OWN_SETTLES_SECONDS
from edge_agent.jobs.runtime import Runtime
from edge_agent.session.identity import Identity
from simulations.engine.device import DAY, DeviceEnvironment, SimulatedDevice
from simulations.engine.network import Network
from simulations.engine.pools import Pool
from simulations.engine.scheduler import WorkScheduler
from simulations.engine.shortcuts import Checksums, SharedRuntime
from simulations.engine.storage import BlobStore, DeviceDisk
from simulations.engine.worker import WorkerResources, model_key
from simulations.fleet.scenario import Conditions, Scenario
from simulations.fleet.splits import FleetData
from simulations.virtual import START, WORK_SECONDS, AggregatorHost

_HOPELESS_ROUNDS = 3
_HOPELESS_IN_A_SCENARIO = 20
_JOINS_A_SECOND = 1000
_COLLECT_AFTER = 500_000, 100, 100
_LAST_WORDS_SECONDS = 30.0
"""For devices to say what a release has changed for them."""


class _Aggregator(AggregatorHost):
    cpu_seconds = 0.0

    def feed(self, event: aggregator.Event | agent.Event) -> None:
        began = time.thread_time()
        super().feed(event)
        self.cpu_seconds += time.thread_time() - began

    def apply(self, effect: aggregator.Effect | agent.Effect) -> None:
        # Their bytes count, but nobody is there to label them.
        if isinstance(effect, UploadsArrived):
            self.store.apply(
                Save(dict.fromkeys([*self.store.names(UNWRITTEN), *self.store.names(UNWANTED)]))
            )
        super().apply(effect)


class Run:
    """An aggregator and its simulated devices, on one job. `running` makes one."""

    def __init__(
        self,
        job: Job,
        fleet: FleetData,
        scenario: Scenario,
        env: DeviceEnvironment,
        on_notice: Callable[[Notice], None],
    ) -> None:
        self.job, self.env, self.world, self._scenario = job, env, env.world, scenario
        self._names = fleet.names
        self._conditions = scenario.assign(fleet.names, job.train.seed)
        self.aggregator = _Aggregator(self.world, unattended(job))
        self.aggregator.on_notice = on_notice
        self.aggregator.start()
        self.token = self.aggregator.token()
        self.devices: list[SimulatedDevice] = []
        """One for each share of the data: a device that left has given way to its successor."""
        self.departed = 0
        self.billed_before: Counter[int] = Counter()
        """For each share of the data, what the devices that have left were billed."""
        self._switch_on()

    @property
    def seconds(self) -> float:
        return self.world.now - START

    @property
    def round(self) -> int:
        return self.aggregator.core.run.rounds.progress.round

    def rounds(self) -> Iterator[int]:
        """Runs the job, and pauses after each round and at the end."""
        core, job = self.aggregator.core, self.job
        stalled = self._patience(job)
        # Under a scenario, rounds that bring no update may be bad luck rather than a bad job.
        hopeless = _HOPELESS_ROUNDS if self._scenario == Scenario() else _HOPELESS_IN_A_SCENARIO
        progress = core.run.rounds.progress
        told, back_at, waited = 0, self.world.now, not self._outage_seconds
        while not core.done:

            def moved(before: int = progress.round) -> bool:
                return progress.round > before or progress.failures >= hopeless or core.done

            last_poll = core.run.polls.last_id
            went_on = self.world.run(moved, stalled)
            # After the fleet's last round, its cohorts may train for a long time yet.
            went_on |= core.run.rounds.finished and core.run.polls.last_id > last_poll
            if not went_on or progress.failures >= hopeless:
                raise _why_stuck(read_status(self.aggregator.records, running=True))
            if progress.round > told:
                for device in self.devices if self._outage_seconds else ():
                    device.on_round(progress.round)
                told, back_at = progress.round, self.world.now + self._outage_seconds
            yield progress.round
            if core.done and Trait.PEERS in algorithm_of(job).gives and not waited:
                waited = True  # A site may be back only after the others have finished.
                self.world.run(lambda: not core.done, back_at - self.world.now + job.link.heartbeat)
        if has_personal_models(
            job
        ):  # The aggregator does not wait for devices to tune its release.
            self.world.run(
                lambda: False, OWN_SETTLES_SECONDS * (not job.personal.layers) + 4 * WORK_SECONDS
            )

    @property
    def _outage_seconds(self) -> float:
        return 3600 * max(x.outage_hours for x in (self._scenario.usual, *self._scenario.groups))

    def _patience(self, job: Job) -> float:
        """After so many seconds with no round, the job is stuck."""
        stalled = 10 * (job.train.deadline + job.train.interval + (job.release.soak or 600))
        stalled += len(self._names) / _JOINS_A_SECOND + 2 * self._outage_seconds
        if job.link.budget_mb is not None:
            stalled += 2 * job.link.period_seconds
        everyone = self._scenario.usual, *self._scenario.groups
        return stalled + 2 * DAY * any(each.hours_per_day < 24 for each in everyone)

    def settle(self) -> None:
        """After an operator's request: go on until every job is done, or none gets further."""
        core = self.aggregator.core
        if any(_needs_uploads(each.settings.job) for each in core.runs.values()):
            for device in self.devices:
                device.allow_uploads()
        patience = max(
            self._patience(x) for x in (self.job, *(r.settings.job for r in core.runs.values()))
        )

        def rounds() -> int:
            return sum(each.rounds.progress.round for each in core.runs.values())

        def done() -> bool:
            rollouts = (each.rollout.state for each in core.runs.values())
            return core.done and not any(each.wants_scorers or each.missed for each in rollouts)

        # A job is done until its devices have heard, and have said what that changes.
        self.world.run(lambda: not core.done, patience)
        before = -1
        while not done() and before < (before := rounds()):
            self.world.run(done, patience)
        self.world.run(lambda: False, _LAST_WORDS_SECONDS)

    def finish(self) -> None:
        for _ in self.rounds():
            pass

    def newest_model(self) -> bytes:
        """The fleet's weights as they stand, released or not."""
        core = self.aggregator.core
        progress = core.run.rounds.progress
        whole = core.run.revisions[core.run.revisions.whole_of(progress.revision)]
        return whole.render(core.run.halves.joined(progress.revision, progress.head), 0, {})

    def served(self, device: SimulatedDevice, job: int = 0) -> bytes | None:
        if device.pending:  # Or the answer would depend on where and when its work is done.
            self.env.scheduler.collect(device.pending)
        return self.env.resources.models.get(model_key(device.name, job))

    def _switch_on(self) -> None:
        """Start the next wave of devices: no broker takes a large fleet in one instant."""
        first = len(self.devices)
        for index in range(first, min(first + _JOINS_A_SECOND, len(self._names))):
            self.devices.append(self._join(self._names[index], index, 1))
        if len(self.devices) < len(self._names):
            self.world.after(1, self._switch_on)

    def _join(self, name: str, index: int, generation: int) -> SimulatedDevice:
        conditions: Conditions = self._conditions[index]
        device = SimulatedDevice(self.env, name, index, conditions)
        secret, shares = self.world.secret(name), conditions.shares_readings
        device.start(
            Identity(
                name,
                secret,
                self.token,
                conditions.tags,
                _needs_uploads(self.job),
                shares_readings=shares,
            )
        )
        if conditions.churn:
            life = self.world.chance.expovariate(-math.log1p(-conditions.churn) / DAY)
            self.world.after(life, partial(self._replace, index, generation + 1))
        return device

    def _replace(self, index: int, generation: int) -> None:
        if self.devices[index].gone:  # It was forgotten.
            return
        self.devices[index].leave()
        self.departed += 1
        self.billed_before[index] += self.devices[index].billed
        name = f"{self._names[index][:92]}+{generation}"
        self.devices[index] = self._join(name, index, generation)


@contextmanager
def running(
    job: Job,
    fleet: FleetData,
    scenario: Scenario | None = None,
    pool: Pool | None = None,
    on_notice: Callable[[Notice], None] = lambda notice: None,
    *,
    runtime: Runtime | None = None,
    shortcuts: bool = True,
) -> Iterator[Run]:
    """A run whose devices have begun to join.

    With no `shortcuts`, each device signs and computes for itself: the result is the same.
    """
    scenario = scenario or Scenario()
    check_job(job, scenario)
    job = _with_classes(job, fleet.classes, on_notice)
    runtime = runtime or (SharedRuntime() if shortcuts else Runtime())
    network = Network(job.train.seed, Checksums() if shortcuts else ED25519, runtime.memo)
    with closing(BlobStore()) as blobs, _rare_collections():
        resources = WorkerResources(fleet, job, DeviceDisk(blobs), runtime)
        env = DeviceEnvironment(network, resources, WorkScheduler(resources, fleet, pool), blobs)
        yield Run(job, fleet, scenario, env, on_notice)


@contextmanager
def _rare_collections() -> Iterator[None]:
    """A fleet is many objects that live long, and Python would walk them all again and again."""
    usual = gc.get_threshold()
    gc.set_threshold(*_COLLECT_AFTER)
    try:
        yield
    finally:
        gc.set_threshold(*usual)


def _needs_uploads(job: Job) -> bool:
    return bool(job.upload.bytes or Trait.ACTIVATIONS in algorithm_of(job).gives)


def _with_classes(job: Job, classes: tuple[str, ...], on_notice: Callable[[Notice], None]) -> Job:
    """Under both privacy settings no device is asked for them, but here the logs are at hand."""
    privacy, listed = job.privacy, job.model.classes or job.privacy.classes
    if listed or not (classes and privacy.secure_aggregation and privacy.epsilon):
        return job
    text = "with both masks and privacy.epsilon, a real fleet needs its classes in model.classes"
    on_notice(Notice(text, True))
    return replace(job, privacy=replace(privacy, classes=classes))


def unattended(job: Job) -> Job:
    """Nobody is there to approve a release."""
    return replace(job, release=replace(job.release, approval=False))


def check_job(job: Job, scenario: Scenario) -> None:
    if job.train.serve_only:
        raise InputError(
            "train.serve_only is set, so there is no training to rehearse",
            "Rehearse a job that trains, with --then 'propose MODEL'.",
        )
    if not job.train.rounds:
        raise InputError("train.rounds is 0, so the job has no end", "Add --set train.rounds=60.")
    scenario.check(job)
    check_architecture(job)
    check_rule(job.aggregate)


def _why_stuck(status: Status) -> CoveyError:
    reasons = [f"{each.id}: {each.reason}" for each in status.devices if each.reason]
    advice = "Add devices, or lower train.min_devices." * ("ready" in (status.waiting or ""))
    more = [f"and {len(reasons) - 3} more"] if len(reasons) > 3 else []
    fix = "\n  ".join(reasons[:3] + more) or advice
    cause = status.waiting or status.candidate or "no device answers within train.deadline"
    kind = CoveyError if status.round else InputError
    return kind(f"the fleet can't run round {status.round + 1}: {cause}", fix)
