"""What an aggregator's shell and a gateway's share: a broker, a console and the main loop."""

import gc
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

from aggregator.audit import audit_settings, changes_between
from aggregator.brokers.choice import BrokerFlags, BrokerLocation, choose
from aggregator.console.process import ConsoleProcess
from aggregator.controls import AnyControl, Request
from aggregator.fleet.fleet import Fleet, MessageBatch, Rekeyed
from aggregator.fleet.job_list import read_jobs
from aggregator.fleet.transport import LoginsChanged
from aggregator.monitoring.tensorboard import EventLog
from aggregator.overrides import BY_FLAGS
from aggregator.rivals import RivalWatch
from covey.commands.log import log_notice
from covey.errors import InputError
from covey.events import Notice, Publish, Received, Tick
from covey.operator_log import OperatorLog
from covey.reactor import Reactor
from covey.state.files import folder_name
from covey.state.folder import Database
from covey.state.records import Records
from covey.systemd import Watchdog
from covey.wire.link import Dial, Link
from covey.wire.link_log import LinkLog
from covey.wire.topics import aggregator_filters

_CHORES_SECONDS = 0.2
_EVENTS_SECONDS = 5.0
_SNAPSHOT_SECONDS, _JOIN_SNAPSHOT_SECONDS = 600.0, 1.0
_SNAPSHOT_SHARE = 0.02
_FIRST_CONTACT_TRIES = 4
_KEEPALIVE = 30
_OBJECTS_BETWEEN_COLLECTIONS = 50_000
"""More than a batch holds at once, or its records would outlive collections, and bring on full
ones, which walk every device."""
GAVE_WAY = "gave way"


def second_copy(folder: Path) -> InputError:
    return InputError(
        f"another copy of {folder} runs this fleet, so this one has given way",
        "Use that one. Or stop it for good, and start this one with --take-over.",
    )


def _batched(events: list[Any]) -> Iterator[object]:
    for received, run in itertools.groupby(events, lambda each: isinstance(each, Received)):
        alike = [*run]
        yield from [MessageBatch(alike)] if received else alike


class FleetCore(Protocol):
    """A core that has a fleet."""

    fleet: Fleet
    records: Records
    log: OperatorLog

    @property
    def wake_at(self) -> float: ...

    def handle(self, event: Any, now: float) -> Sequence[object]: ...


class FleetShell:
    """Binds such a core to MQTT, its state folder and the clock. A subclass adds its own I/O."""

    def __init__(
        self,
        core: FleetCore,
        secret: bytes,
        flags: BrokerFlags,
        database: Database,
        reactor: Reactor,
        console: ConsoleProcess | None,
    ) -> None:
        self._core, self._secret, self._database, self._reactor = core, secret, database, reactor
        self._console, self._watchdog, self.folder = console, Watchdog(), database.path.parent
        self._events: dict[int, EventLog] = {}
        self._events_at = 0.0
        self._snapshot = -math.inf, 0.0, 0
        """When the last was begun, how long it took, and how many devices it has."""
        last, roster = core.records.get("broker", BrokerLocation), core.fleet.roster
        self.broker = choose(flags, self.folder, roster.id, secret, core.fleet.keys, last)
        if last and last.url != self.broker.location.url and roster.by_name:
            text = f"the broker was at {last.url}, where enrolled devices still look for it"
            way = "Serve there, and run `covey move`; or give each a new token or --broker"
            core.log.notice(f"{text}. {way}", warning=True)
        self._last_url = last.url if last else self.broker.location.url
        self._link = Link(reactor)
        self._pending: list[object] = []
        self._logins_changed, self.starts_again = True, False
        self._rivals = None if self.broker.supervisor else RivalWatch(roster.id, core.fleet.signer)

    @property
    def has_moved(self) -> bool:
        return bool(self._core.fleet.keys.moved_to)

    @property
    def records(self) -> Records:
        return self._core.records

    @property
    def _wake_at(self) -> float:
        return min(self._core.wake_at, self._link.wake_at)

    def _hear(self) -> list[object]:
        events, rivals = self._link.poll(), self._rivals
        if rivals is None:  # Nobody else can log in to a broker of its own.
            return [*events]
        for event in () if self.has_moved else events:
            heard = rivals.take(event, self._reactor.now())
            if heard.is_second:
                self.records.put(GAVE_WAY, True)
                self._database.commit_saves(self.records.drain())
                raise second_copy(self.folder)
            if heard.say:
                self._link.publish(heard.say)
        return [x for x in events if not (isinstance(x, Received) and x.topic == rivals.topic)]

    def run(self, on_ready: Callable[[], None], until: Callable[[], bool] = bool) -> None:
        core = self._core
        reactor = self._reactor
        link = self._link
        supervisor = self.broker.supervisor
        gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
        link_log, chores_at, ready = LinkLog(link), 0.0, False
        try:
            core.records.put("console", self._console.url if self._console else "")
            self._feed([Tick()])
            if supervisor:
                supervisor.start()
            filters = aggregator_filters(core.fleet.roster.id)
            echo = self._rivals.topic if self._rivals else ""
            link.want(Dial(self.broker.endpoint, filters, _KEEPALIVE, echo))
            while not (reactor.stopping or self.starts_again):
                if reactor.now() >= chores_at:
                    self._chores()
                    chores_at = reactor.now() + _CHORES_SECONDS
                events, self._pending = [*self._hear(), *self._pending], []
                self._feed([*events, Tick()] if reactor.now() >= core.wake_at else events)
                if link.connected and not ready:
                    # Only now, so that a start that fails never moves the fleet's address.
                    self._record_broker()
                    self._feed([Tick()])
                    ready = True
                    on_ready()
                elif not ready and not core.fleet.roster.devices:
                    # A new fleet's broker is more likely mistyped than down.
                    if link.fault and link.failures >= _FIRST_CONTACT_TRIES:
                        raise link.fault
                else:
                    for notice in link_log.news():
                        log_notice(notice)
                if until() and link.connected:
                    break
                reactor.wait(0 if self._pending else min(self._wake_at, chores_at))
            self._write_events(Records(self._database))
            self._database.take_snapshot()
        finally:
            link.close()
            if supervisor:
                supervisor.stop()

    def ask(self, control: AnyControl, by: str) -> None:
        """Carry out a request of the shell's own, whose reply nobody waits for."""
        self._feed([Request("shell", control, by)])
        self._core.records.delete("reply/shell")

    def _record_broker(self) -> None:
        records, location = self._core.records, self.broker.location
        records.put("broker", location)
        old, new = {"--broker": self._last_url}, {"--broker": location.url}
        audit_settings(records, changes_between(old, new), BY_FLAGS, self._reactor.now())

    def _chores(self) -> None:
        self._database.check_file()
        records, supervisor = Records(self._database), self.broker.supervisor
        self._pending += records.each("request/", Request)
        self._link.publish_rate = self._core.fleet.publish_rate
        if supervisor and not supervisor.alive:
            log_notice(Notice("the broker died; starting it again", True))
            supervisor.start()
        self._watchdog.beat()
        self._keep_snapshot()
        self.starts_again |= self._reactor.clock_was_set
        if self._console:
            self._console.tend(connected=self._link.connected)
        if self._reactor.now() >= self._events_at:
            self._write_events(records)

    def _keep_snapshot(self) -> None:
        """Sooner if a device has joined, as its token may not let it in again."""
        count, began = len(self._core.fleet.roster.devices), self._reactor.now()
        at, took, devices = self._snapshot
        wait = _SNAPSHOT_SECONDS if count == devices else _JOIN_SNAPSHOT_SECONDS
        if self._database.changed and began >= at + max(wait, took / _SNAPSHOT_SHARE):
            self._database.take_snapshot()
            self._snapshot = began, self._reactor.now() - began, count

    def _write_events(self, records: Records) -> None:
        self._events_at = self._reactor.now() + _EVENTS_SECONDS
        try:
            for job in read_jobs(records):
                run = folder_name(job.name) if job.number else ""
                log = self._events.setdefault(job.number, EventLog(self.folder, run))
                log.catch_up(job.records(records))
        except OSError as error:
            self._events_at += 600
            log_notice(Notice(f"can't write TensorBoard's events: {error}", True))

    def _feed(self, events: list[object]) -> None:
        """One commit for all the events, and nothing said until it is on disk."""
        core = self._core
        effects = self._database.commit_saves(
            effect
            for event in _batched(events)
            for effect in core.handle(event, self._reactor.now())
        )
        if self._logins_changed or LoginsChanged() in effects:
            self._logins_changed = False
            enrol = core.fleet.keys.password(self._secret)
            self.broker.set_logins(
                self._secret, enrol, core.fleet.roster.with_logins, core.fleet.links()
            )
        for effect in effects:
            self._carry_out(effect)

    def _carry_out(self, effect: object) -> None:
        if isinstance(effect, Publish):
            self._link.publish(effect)
        elif isinstance(effect, Notice):
            log_notice(effect)
        elif isinstance(effect, Rekeyed):
            self.starts_again = True
