"""A device that is turned away thins out its tries, and pays for them from its budget."""

import itertools

import pytest
from msgspec.structs import replace
from support.fleet import Fleet
from support.logs import make_job
from support.processes import free_port
from support.proxy import CountingProxy

from aggregator.controls import Revoke
from covey.events import Disconnected, Failure, LinkFailed, Overhead, Received
from covey.reactor import Reactor
from covey.wire import cost
from covey.wire.endpoint import Endpoint
from covey.wire.link import Dial, Link
from covey.wire.topics import Lane, parse
from simulations.virtual import DeviceHost

HOUR, DAY, MONTH = 3600, 86400, cost.SECONDS_A_MONTH
CONNECTION = cost.connection(["c" * 12], ("cv/ffffffff/aaaaaaaaaaaa/d",))


class Watched(DeviceHost):
    """Each dial ends as `fault` says. Its bill is counted here, apart from its own meter."""

    fault = None

    def watch(self):
        self.dials, self.billed = [], 0
        self._mark = len(self.world.wire)

    def ping(self):
        """As often as paho does under the default keepalive and heartbeat."""
        if self.subscribed:
            self.billed += cost.PING.billed
            self.feed(cost.PING)
        self.world.after(HOUR / 11, self.ping)

    def settle(self):
        if self.wanted_topic() not in (None, self.subscribed):
            self.dials.append(self.world.now)
            price = cost.FAILED_ATTEMPT if self.fault is Failure.UNREACHED else CONNECTION
            self.billed += price.billed
            if self.fault:
                self.subscribe(None)
                for event in price, LinkFailed(self.fault, "it failed"):
                    for effect in self.core.handle(event, self.now):
                        self.apply(effect)
        super().settle()

    def feed(self, event):
        if isinstance(event, Received):  # What is sent while it is hung up never reaches it.
            self.billed += cost.billed_publish(event.topic, len(event.payload))
        super().feed(event)

    def drop(self, fault):
        self.fault = fault
        self.subscribe(None)
        self.core.session.take(Disconnected(), self.now)
        self.feed(LinkFailed(Failure.CUT_OFF, "it closed the connection"))

    @property
    def bill(self):
        sent = [
            e for e in self.world.wire[self._mark :] if parse(e.topic)[1] in (Lane.UP, Lane.JOIN)
        ]
        return self.billed + sum(cost.billed_publish(e.topic, len(e.payload)) for e in sent)

    @property
    def gaps(self):
        return [later - earlier for earlier, later in itertools.pairwise(self.dials)]


def watched(host):
    host.__class__ = Watched
    host.watch()
    host.ping()
    return host


@pytest.fixture
def fleet_of_one(pump_logs):
    def make(*settings):
        fleet = Fleet(make_job(*settings, devices=1, rounds=1))
        host = fleet.add("pump", pump_logs / "pump-0")
        fleet.finish().wait(100)
        return fleet, watched(host)

    return make


def dismiss(fleet, host):
    fleet.control(Revoke("pump"))


def spend_the_token(fleet, host):
    token = fleet.aggregator.token(b"old", expires=1)
    host.identity = type(host.identity)("late", fleet.world.secret("late"), token)
    host.store.rows.clear()
    host.start()


def ask_another_aggregator(fleet, host):
    token = replace(host.identity.token, ticket=fleet.aggregator.token(b"new").ticket)
    host.identity = type(host.identity)("stranger", fleet.world.secret("stranger"), token)
    host.start()


REFUSALS = {
    "the login is refused": lambda fleet, host: host.drop(Failure.REFUSED),
    "the broker hangs up": lambda fleet, host: host.drop(Failure.CUT_OFF),
    "it is revoked": dismiss,
    "its token is spent": spend_the_token,
    "its joins get no answer": ask_another_aggregator,
}


@pytest.mark.parametrize("way", REFUSALS)
def test_a_refused_device_backs_off_to_hours(way, fleet_of_one):
    fleet, host = fleet_of_one()
    REFUSALS[way](fleet, host)
    fleet.wait(MONTH)

    assert min(host.gaps[-50:]) > 3 * HOUR and max(host.gaps) <= 6 * HOUR + 1
    assert host.bill < 2e6


@pytest.mark.parametrize("clock", ["right", "never set"])
@pytest.mark.parametrize("way", ["the login is refused", "its joins get no answer"])
def test_restarts_neither_end_the_wait_nor_make_it_endless(way, clock, fleet_of_one):
    fleet, host = fleet_of_one()
    REFUSALS[way](fleet, host)
    fleet.wait(2 * DAY)
    host.watch()
    for _ in range(2 * DAY // 900):
        host.clock_error = 0 if clock == "right" else 100 - fleet.world.now
        host.start()
        fleet.wait(900)

    assert 3 <= len(host.dials) <= 25


def test_a_restart_tries_at_once_what_may_have_been_mended(fleet_of_one):
    fleet, host = fleet_of_one()
    REFUSALS["the login is refused"](fleet, host)
    fleet.wait(2 * DAY)
    host.watch()
    host.start()
    fleet.wait(5)

    assert len(host.dials) == 1


def test_a_new_token_is_tried_at_once(fleet_of_one):
    fleet, host = fleet_of_one()
    spend_the_token(fleet, host)
    fleet.wait(2 * DAY)
    host.identity = type(host.identity)("late", host.identity.secret, fleet.aggregator.token())
    host.start()

    fleet.until(lambda: "late" in fleet.core.fleet.roster.by_name, seconds=1)


@pytest.mark.parametrize(
    ("settings", "outage"), [((), 60), ((), 12 * HOUR), (("link.budget_mb=5",), 240)]
)
def test_a_device_whose_link_dropped_is_back_in_half_a_minute(settings, outage, fleet_of_one):
    fleet, host = fleet_of_one(*settings)
    host.drop(Failure.UNREACHED)
    fleet.wait(outage)
    host.fault = None

    fleet.until(lambda: host.core.session.schedule.acknowledged, seconds=31)


def test_a_device_listens_for_an_aggregator_that_was_away_for_days(fleet_of_one):
    fleet, host = fleet_of_one()
    fleet.aggregator.subscribe(None)
    fleet.wait(3 * DAY)
    fleet.aggregator.start()

    fleet.until(lambda: host.core.session.schedule.acknowledged, seconds=31)


@pytest.mark.parametrize("fault", [*Failure, "no aggregator", "flapping"])
def test_tries_are_held_within_the_budget(fault, fleet_of_one):
    fleet, host = fleet_of_one("link.budget_mb=0.11", "link.budget_period=day")
    if fault == "no aggregator":
        fleet.aggregator.subscribe(None)
        host.start()
    elif fault != "flapping":
        host.drop(fault)
    for _ in range(3):
        host.watch()
        for _ in range(DAY // 120):
            fleet.wait(120)
            if fault == "flapping" and host.subscribed:
                host.drop(None)
        assert host.dials or host.subscribed
        assert host.bill <= 110_000


def attempt(endpoint):
    """What one dial is billed, and how it ends."""
    reactor, events = Reactor(), []
    link, give_up = Link(reactor), reactor.now() + 30
    link.want(Dial(endpoint, ("cv/#",), 30))
    while not any(isinstance(each, LinkFailed) for each in events):
        assert reactor.now() < give_up
        events += link.poll()
        reactor.wait(reactor.now() + 0.01)
    return sum(each.billed for each in events if isinstance(each, Overhead)), events[-1].how


def test_a_failed_tls_handshake_is_a_refusal_and_is_billed_in_full(processes, tmp_path):
    from aggregator.brokers.certificate import issue
    from aggregator.fleet.keys import FleetKeys

    key, certificate = tmp_path / "tls.key", tmp_path / "tls.crt"
    pin = issue(key, certificate, "localhost", bytes(32), FleetKeys(0, b"", b""))
    tls = f"certfile {certificate}", f"keyfile {key}", "allow_anonymous false"
    proxy = CountingProxy(processes.mosquitto(*tls))
    for trust in {}, {"pin": bytes(32)}, {"pin": pin}:  # The last gets as far as the login.
        before = proxy.up + proxy.down
        billed, how = attempt(Endpoint("mqtts", "127.0.0.1", proxy.port, **trust))
        assert how is Failure.REFUSED and billed >= proxy.up + proxy.down - before > 500
    proxy.close()

    nobody = Endpoint("mqtts", "127.0.0.1", free_port())
    assert attempt(nobody) == (cost.FAILED_ATTEMPT.billed, Failure.UNREACHED)
