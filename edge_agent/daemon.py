"""The agent's shell: binds its core to MQTT, its state folder, the clock and worker threads."""

import os
import queue
import random
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from covey.commands.log import follow_clock, log_notice
from covey.data import Dataset
from covey.datasets import example_spec
from covey.events import FromSite, Notice, Publish, Tick, ToSite
from covey.job import Job
from covey.reactor import Reactor
from covey.sources import source_of
from covey.state.files import DAMAGED, DATABASE, set_database_aside
from covey.state.folder import Database, StorageError
from covey.state.records import DamagedStateError
from covey.wire.endpoint import Endpoint
from covey.wire.link import Dial, Link
from covey.wire.link_log import LinkLog
from edge_agent import memory
from edge_agent.core import Agent, Effect, Event, Leave
from edge_agent.erasure import mark_forgotten
from edge_agent.jobs.runtime import Runtime
from edge_agent.jobs.work import Dropped, Fit, ForJob, Hold, ServingNews, Work
from edge_agent.jobs.worker import Worker, needs_logs
from edge_agent.model_files import ModelFiles
from edge_agent.policy import Policy
from edge_agent.session.identity import Identity
from edge_agent.session.session import Forgotten
from edge_agent.session.trust import Trust, Trusted
from edge_agent.settings import BrokerRoute, load_trust, save_trust, with_login

if TYPE_CHECKING:
    from edge_agent.serving.service import Service

_SURVEY_SECONDS = 10.0
_POLICY_SECONDS = 5.0
_RECOVERY_SECONDS = 10.0
_TRAINING_NICENESS = 10
_SITE_KEEPALIVE = 30


@dataclass(frozen=True)
class Setup:
    """What `covey agent` hands its daemon."""

    folder: Path
    data: Path | None
    identity: Identity
    route: BrokerRoute
    policy: Policy
    runtime: Callable[[], Runtime]
    """Each job has its own, so that its plan stays loaded while another trains."""
    models: ModelFiles
    serving: "Service | None" = None
    site: Endpoint | None = None
    """The broker that it shares with its peers."""


class _WorkThread:
    """A thread that does one job at a time. A job's event, or its exception, goes to `results`."""

    def __init__(
        self, reactor: Reactor, results: "queue.SimpleQueue[Event | Exception]", niceness: int = 0
    ) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], Event] | None] = queue.SimpleQueue()
        self._reactor, self._results = reactor, results
        self._thread = threading.Thread(target=self._run, args=[niceness], daemon=True)
        self._thread.start()

    def submit(self, job: Callable[[], Event]) -> None:
        self._jobs.put(job)

    def _run(self, niceness: int) -> None:
        if niceness and sys.platform == "linux":  # Elsewhere a priority is the whole process's.
            os.nice(niceness)
        while job := self._jobs.get():
            try:
                self._results.put(job())
            except Exception as error:
                self._results.put(error)
            del job  # It holds weights.
            self._reactor.wake()

    def finish(self, seconds: float | None) -> None:
        self._jobs.put(None)
        self._thread.join(seconds)


class _ForgottenError(Exception):
    pass


def run_agent(setup: Setup, reactor: Reactor, beat: Callable[[], object]) -> None:
    """Until the reactor stops, or the device is forgotten. Damaged records cost it no model."""
    records = setup.folder / DATABASE
    if setup.models.names and not (records.exists() and records.stat().st_size):
        _say_records_are_lost(f"{records} is missing or empty")
    while not reactor.stopping:
        beat()  # A restart would not mend a full disk, so waiting for one is alive too.
        follow_clock(reactor)
        try:
            with Database(setup.folder, "agent", create=True) as database:
                database.check()
                _Daemon(setup, reactor, database).run(beat)
        except _ForgottenError:
            return
        except StorageError as error:
            log_notice(Notice(f"{error.one_line} The last good model stays in place.", True))
            reactor.sleep(_RECOVERY_SECONDS)
        except DamagedStateError as error:
            set_database_aside(setup.folder)
            _say_records_are_lost(f"{error.cause}. It was moved to {DAMAGED}")
            reactor.sleep(1)


def _say_records_are_lost(cause: str) -> None:
    text = f"{cause}. The agent has lost its residual and its count of bytes, and will catch up"
    log_notice(Notice(f"{text} afresh. The last good model stays in place.", True))


def steer_link(link: Link, core: Agent, route: BrokerRoute, identity: Identity) -> None:
    """Connect, or hang up, as the core now wants."""
    dial, session, trust = None, core.session, core.trust.trust
    if session.schedule.awake:
        # The new address may be mistyped, so until it has answered, some tries go to the old one.
        if trust.fallback and (link.failures + session.unanswered_calls) % 8 >= 6:
            trust = Trust(trust.fallback)
        address = session.address if session.enrolled else ""
        login = with_login(route.to(trust), trust.token, identity.secret, address)
        dial = Dial(login, (session.inbox,), core.jobs.link.keepalive)
    link.publish_rate = core.jobs.link.publish_rate
    link.want(dial)


def _do(worker: Worker, work: Work) -> ForJob:
    outcome = worker.run(work)
    if not isinstance(work, Fit):  # The next round would only fault the same pages in again.
        memory.give_back()
    return ForJob(work.owner, outcome)


def _close(worker: Worker) -> Tick:
    worker.close()
    return Tick()


class _Daemon:
    def __init__(self, setup: Setup, reactor: Reactor, database: Database) -> None:
        self._setup, self._reactor, self._database = setup, reactor, database
        identity = replace(setup.identity, trust=load_trust(setup.folder))
        self._core = Agent(identity, database, random.Random(), reactor.now(), _SURVEY_SECONDS)
        self._workers: dict[int, Worker] = {}
        self._link, self._site_link = Link(reactor), Link(reactor)
        self._results: queue.SimpleQueue[Event | Exception] = queue.SimpleQueue()
        # Jobs take turns on one thread: each has one piece of work waiting, and the oldest is next.
        # The owner's policy must not wait for training. Nor does a rollback, unless it needs logs.
        self._training = _WorkThread(
            reactor, self._results, _TRAINING_NICENESS if setup.serving else 0
        )
        self._quick_work = _WorkThread(reactor, self._results)
        self._policy_at = 0.0
        self._health: dict[int, object] = {}

    def _worker(self, job: int) -> Worker:
        if job not in self._workers:
            setup, models = self._setup, self._core.jobs.runs[job].models
            swap = partial(self._swap, job, lambda: models.job.name if models.job else "")
            installed = partial(setup.models.read, job)
            self._workers[job] = Worker(
                setup.identity.name, self._open_data, setup.runtime(), swap, installed
            )
        return self._workers[job]

    def _swap(self, job: int, name: Callable[[], str], model: bytes | None) -> None:
        self._setup.models.swap(job, name(), model)
        if self._setup.serving:
            self._setup.serving.offer(job, model)

    def _drop(self, job: int) -> None:
        self._swap(job, str, None)
        self._health.pop(job, None)
        if worker := self._workers.pop(job, None):
            self._training.submit(partial(_close, worker))

    def _open_data(self, job: Job) -> Dataset:
        if self._setup.serving:
            return self._setup.serving.recording.open(job)
        assert self._setup.data is not None
        store = self._setup.folder / "logs"
        return source_of(job.data).open(self._setup.data, example_spec(job), store)

    def _ask_policy(self) -> Hold:
        return Hold("policy", self._setup.policy.objection())

    def run(self, beat: Callable[[], object]) -> None:
        reactor, link, site = self._reactor, self._link, self._site_link
        logs = LinkLog(link), LinkLog(site)
        try:
            self._feed([self._ask_policy()])
            while not (reactor.stopping or reactor.clock_was_set):
                beat()
                self._feed([*link.poll(), *map(FromSite, site.poll()), *self._outcomes()])
                for notice in (each for log in logs for each in log.news()):
                    log_notice(notice)
                reactor.wait(min(self._core.wake_at, link.wake_at, site.wake_at))
            self._feed([Leave()] if reactor.stopping else [])
        finally:
            for worker in self._workers.values():
                worker.cancelled = True
            link.close()
            site.close()
            for thread in (self._quick_work, self._training):
                thread.finish(2.0 if reactor.stopping else None)
            for worker in () if reactor.stopping else self._workers.values():
                worker.close()  # The next daemon takes up its views.

    def _steer_link(self) -> None:
        steer_link(self._link, self._core, self._setup.route, self._setup.identity)
        site, topics = self._setup.site, self._core.site_topics
        self._site_link.want(Dial(site, topics, _SITE_KEEPALIVE) if site and topics else None)

    def _outcomes(self) -> list[Event]:
        now = self._reactor.now()
        if now >= self._policy_at and self._setup.policy != Policy():
            self._policy_at = float("inf")
            self._quick_work.submit(self._ask_policy)
        events: list[Event] = [Tick()] if now >= self._core.wake_at else []
        events += self._serving_news(self._setup.serving) if self._setup.serving else ()
        while not self._results.empty():
            result = self._results.get()
            if isinstance(result, Exception):
                raise result
            if isinstance(result, Hold):
                self._policy_at = now + _POLICY_SECONDS
            events.append(result)
        return events

    def _serving_news(self, serving: "Service") -> Iterator[Event]:
        for number, run in self._core.jobs.runs.items():
            if run.models.job:
                serving.use_aliases(number, run.models.job.data.aliases)
                serving.use_events(number, run.models.job.events)
            yield from (ForJob(number, each) for each in serving.take_readings(number))
            if (predicted := serving.predicted(number)) != run.live.predicted:
                yield ForJob(number, predicted)
            if (health := serving.health(number)) != self._health.get(number):
                self._health[number] = health
                yield ForJob(number, Hold("sensors", health.broken))
                yield ForJob(number, ServingNews(health.drift, health.stopped, health.notices))

    def _effects_of(self, events: list[Event]) -> Iterator[Effect]:
        for event in events:
            for effect in self._core.handle(event, self._reactor.now()):
                if isinstance(effect, Dropped):  # It must come before the commit.
                    self._drop(effect.owner)
                yield effect

    def _feed(self, events: list[Event]) -> None:
        for effect in self._database.commit_saves(self._effects_of(events)):
            if isinstance(effect, Publish):
                self._link.publish(effect)
            elif isinstance(effect, ToSite):
                self._site_link.publish(effect.message)
            elif isinstance(effect, Notice):
                log_notice(effect)
            elif isinstance(effect, Work):
                thread = self._training if needs_logs(effect) else self._quick_work
                thread.submit(partial(_do, self._worker(effect.owner), effect))
            elif isinstance(effect, Trusted):
                try:
                    save_trust(self._setup.folder, effect.trust)
                except OSError as error:
                    raise StorageError(f"can't store the fleet's keys: {error}") from None
            elif isinstance(effect, Forgotten):
                mark_forgotten(self._setup.folder)
                raise _ForgottenError
        if events:
            self._steer_link()
        for number, run in self._core.jobs.runs.items() if self._setup.serving else ():
            if (job := run.models.job) and job.graph.readings and self._setup.serving:
                self._setup.serving.use_neighbours(number, run.talk.neighbours.live, job.graph.wait)
