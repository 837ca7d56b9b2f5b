"""The aggregator's shell: binds its core to MQTT, its state folder, the clock and a broker."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from aggregator.brokers.choice import Doorway, Flags, choose
from aggregator.building import build
from aggregator.console.keeper import Keeper
from aggregator.context import Compile, Landed, LoginsChanged
from aggregator.coordinator import Coordinator, Edited, Effect, Event
from aggregator.devices.tokens import KEY_FILE
from aggregator.monitoring.tensorboard import EventLog
from aggregator.queries.landing import write_uploads
from aggregator.rounds.rules import check_rule
from aggregator.steering.controls import Request
from covey.commands.log import log_notice
from covey.errors import InputError
from covey.events import Notice, Publish, Save, Tick
from covey.graph.compiler import check_architecture
from covey.job import Job, load_job
from covey.reactor import Reactor
from covey.state.folder import Database, load_secret
from covey.state.records import Records
from covey.systemd import Watchdog
from covey.wire.link import Dial, Link
from covey.wire.link_log import LinkLog
from covey.wire.topics import aggregator_filters

_CHORES_SECONDS = 0.2
_EVENTS_SECONDS = 5.0
_FIRST_CONTACT_TRIES = 4
_KEEPALIVE = 30


@dataclass(frozen=True)
class JobFile:
    path: Path
    settings: tuple[str, ...]

    def load(self) -> Job:
        return load_job(self.path, self.settings)

    def stamp(self) -> tuple[int, int] | None:
        try:
            status = os.stat(self.path)
        except OSError:
            return None
        return status.st_mtime_ns, status.st_size


class Server:
    def __init__(
        self,
        source: JobFile | None,
        job: Job,
        folder: Path,
        flags: Flags,
        database: Database,
        reactor: Reactor,
        console: Keeper | None = None,
    ) -> None:
        self._console, self._watchdog = console, Watchdog()
        self._events, self._events_at = EventLog(folder), 0.0
        self._source, self._database, self._reactor = source, database, reactor
        self._stamp = self._settling = source and source.stamp()
        self._secret = load_secret(folder / KEY_FILE)
        self.core = self._make_core(job)
        context = self.core.context
        last = context.records.get("doorway", Doorway)
        self.broker = choose(flags, folder, context.facts.fleet, self._secret, last)
        if last and last.url != self.broker.doorway.url and context.roster.by_name:
            context.notice(
                f"the broker was at {last.url}: enrolled devices need a new token or --broker",
                warning=True,
            )
        self._link = Link(reactor)
        self._pending: list[Event] = []
        self._logins_changed = True

    def _make_core(self, job: Job) -> Coordinator:
        core = Coordinator(job, self._secret, self._database, self._reactor.now())
        if core.context.facts.authority:
            raise InputError(
                f"{self._database.path.parent} is a gateway's state folder",
                "Run `covey gateway` on it, or give --state another folder.",
            )
        if core.context.kit is None:
            check_architecture(job)
        check_rule(job.aggregate)
        return core

    def _hear(self) -> list[Event]:
        return [*self._link.poll()]

    @property
    def _wake_at(self) -> float:
        return min(self.core.wake_at, self._link.wake_at)

    def run(self, on_ready: Callable[[], None], *, exit_when_done: bool) -> None:
        reactor, link, supervisor = self._reactor, self._link, self.broker.supervisor
        link_log, chores_at, ready = LinkLog(link), 0.0, False
        try:
            self.core.context.records.put("console", self._console.url if self._console else "")
            self._land()
            self._feed([Tick()])
            if supervisor:
                supervisor.start()
            filters = aggregator_filters(self.core.context.facts.fleet)
            link.want(Dial(self.broker.endpoint, filters, _KEEPALIVE))
            while not reactor.stopping:
                if reactor.now() >= chores_at:
                    self._chores()
                    chores_at = reactor.now() + _CHORES_SECONDS
                events, self._pending = [*self._hear(), *self._pending], []
                self._feed([*events, Tick()] if reactor.now() >= self.core.wake_at else events)
                if link.connected and not ready:
                    # Only now, so that a start that fails never moves the fleet's address.
                    self.core.context.records.put("doorway", self.broker.doorway)
                    self._feed([Tick()])
                    ready = True
                    on_ready()
                elif not ready and not self.core.context.roster.devices:
                    # A new fleet's broker is more likely mistyped than down.
                    if link.fault and link.failures >= _FIRST_CONTACT_TRIES:
                        raise link.fault
                else:
                    for notice in link_log.news():
                        log_notice(notice)
                if exit_when_done and self.core.done and link.connected:
                    break
                reactor.wait(0 if self._pending else min(self._wake_at, chores_at))
            self._write_events(Records(self._database))
        finally:
            link.close()
            if supervisor:
                supervisor.stop()

    def _chores(self) -> None:
        records, supervisor = Records(self._database), self.broker.supervisor
        self._pending += [records.need(key, Request) for key in records.names("request/")]
        self._link.publish_rate = self.core.context.job.link.publish_rate
        if supervisor and not supervisor.alive:
            log_notice(Notice("the broker died; starting it again", True))
            supervisor.start()
        self._watchdog.beat()
        if self._console:
            self._console.tend(connected=self._link.connected)
        if self._reactor.now() >= self._events_at:
            self._write_events(records)
        # An editor may be halfway through saving, so the file must stand still for a moment.
        stamp, before = self._source and self._source.stamp(), self._settling
        self._settling = stamp
        if self._source and stamp and stamp == before and stamp != self._stamp:
            self._stamp = stamp
            self._reload_job(self._source)

    def _write_events(self, records: Records) -> None:
        self._events_at = self._reactor.now() + _EVENTS_SECONDS
        try:
            self._events.catch_up(records)
        except OSError as error:
            self._events_at += 600
            log_notice(Notice(f"can't write TensorBoard's events: {error}", True))

    def _reload_job(self, source: JobFile) -> None:
        try:
            job = source.load()
            if self.core.context.kit is None:
                check_architecture(job)
            check_rule(job.aggregate)
            self._pending.append(Edited(job))
        except InputError as error:
            self.core.context.note("edit", f"the edited job was not applied: {error.one_line}")
            self._pending.append(Tick())

    def _land(self) -> None:
        context = self.core.context
        try:
            write_uploads(context.records, context.job, self._database.path.parent)
            context.note("landing", "")
        except OSError as error:
            context.note(
                "landing", f"uploads wait, as {error.filename} can't be written: {error.strerror}"
            )
        self._pending.append(Tick())

    def _feed(self, events: list[Event]) -> None:
        """One commit for all the events, and nothing said until it is on disk."""
        later: list[Effect] = []
        self.core.look_ahead(events)
        for event in events:
            for effect in self.core.handle(event, self._reactor.now()):
                if isinstance(effect, Save):
                    self._database.apply(effect)
                else:
                    later.append(effect)
        self._database.commit()
        if self._logins_changed or any(isinstance(effect, LoginsChanged) for effect in later):
            self._logins_changed = False
            self.broker.set_logins(self._secret, self.core.context.roster.by_name.values())
        if any(isinstance(effect, Landed) for effect in later):
            self._land()
        for effect in later:
            self._carry_out(effect)

    def _carry_out(self, effect: Effect) -> None:
        if isinstance(effect, Publish):
            self._link.publish(effect)
        elif isinstance(effect, Notice):
            log_notice(effect)
        elif isinstance(effect, Compile):
            self._pending.insert(0, build(effect))
