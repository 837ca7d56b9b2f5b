import socket
import time
from dataclasses import replace

import pytest
from support.certificates import private_authority
from support.processes import free_port, listening
from support.proxy import CountingProxy, limit_keepalive

from aggregator.brokers.certificate import issue
from aggregator.fleet.keys import FleetKeys
from covey.events import Failure, LinkFailed, LinkLimits, Publish, Received
from covey.reactor import Reactor
from covey.wire import client, cost
from covey.wire import link as links
from covey.wire.endpoint import Access, parse_url
from covey.wire.link import Dial, Link


def drive(link, until, seconds=30):
    """Its events, until the condition holds."""
    events, give_up = [], time.monotonic() + seconds
    while not until():
        assert time.monotonic() < give_up, link.fault
        link._reactor.wait(link._reactor.now() + 0.02)
        events += link.poll()
    return events


def listen(link, seconds):
    until = time.monotonic() + seconds
    return drive(link, lambda: time.monotonic() > until)


def dialled(endpoint, keepalive=30, **more):
    link = Link(Reactor())
    endpoint = parse_url(f"mqtt://127.0.0.1:{endpoint}") if isinstance(endpoint, int) else endpoint
    link.want(Dial(endpoint, ("t",), keepalive, **more))
    link.events = drive(link, lambda: link.connected or link.fault)
    return link


def connected(processes):
    return dialled(processes.mosquitto())


def test_a_long_connection_that_is_lost_is_one_failure_with_its_own_cause(processes):
    link = connected(processes)
    link._current.dialled_at -= 1000
    link._current.client._ping_t = 1e-9  # Its last ping was never answered.
    events = link.poll()
    assert link.failures == 1 and "closed the connection" in link.fault.cause
    assert cost.FAILED_ATTEMPT not in events


def test_closing_says_whether_everything_was_sent(processes):
    for seconds, sent in ((10, True), (0, False)):
        link = connected(processes)
        link.publish(Publish("predictions", b"1"))
        assert link.close(seconds) is sent


@pytest.mark.parametrize("right", [True, False])
def test_a_pin_is_checked_over_websockets(processes, tmp_path, right):
    key, certificate = tmp_path / "key", tmp_path / "certificate"
    pin = issue(key, certificate, "127.0.0.1", bytes(32), FleetKeys(0, b"", b""))
    tls = f"certfile {certificate}", f"keyfile {key}"
    web = f"listener {(port := free_port())} 127.0.0.1", "protocol websockets", "socket_domain ipv4"
    processes.mosquitto("allow_anonymous true", *web, *tls)
    processes.until(lambda: listening(port))
    link = dialled(replace(parse_url(f"wss://127.0.0.1:{port}"), pin=pin if right else b"0"))
    assert link.connected if right else "not the one in the join token" in link.fault.cause


def test_it_finds_a_keepalive_that_the_broker_takes(processes):
    proxy = CountingProxy(processes.mosquitto())
    proxy.meddle = limit_keepalive(60)
    link = dialled(proxy.port, 300)
    assert link.connected and link.limits.keepalive == 55 and not link.failures

    proxy.meddle = limit_keepalive(0)
    assert "--broker-client-id" in dialled(proxy.port, 300).fault.fix
    proxy.close()


def test_it_stays_in_earshot_behind_a_nat_that_forgets_idle_flows(processes, monkeypatch):
    monkeypatch.setattr(links, "REPLY_SECONDS", 1.0)
    port = processes.mosquitto()
    proxy = CountingProxy(port)
    proxy.idle_limit = 3.5
    link = dialled(proxy.port, 5)
    drive(link, lambda: link.failures and link.connected)

    listen(link, 7)
    sender = dialled(port)
    sender.publish(Publish("t", b"hello"))
    sender.close()
    assert Received("t", b"hello") in listen(link, 1) and proxy.connections == 2
    proxy.close()


@pytest.mark.parametrize(
    ("setting", "limit"),
    [("max_packet_size 4096", 4096), ("message_size_limit 3000", 2048), ("max_packet_size 0", 0)],
)
def test_messages_pass_a_broker_that_limits_packets(processes, setting, limit):
    port = processes.mosquitto("allow_anonymous true", *[setting] * bool(limit))
    aggregator, device = dialled(port, echo="t"), dialled(port)
    assert aggregator.limits == LinkLimits(0, limit) and not aggregator.failures

    for sender, receiver, content in ((aggregator, device, b"\1"), (device, aggregator, b"\2")):
        sender.publish(Publish("t", content * 60_000))
        drive(sender, lambda sender=sender: not sender._owes)
        assert Received("t", content * 60_000) in listen(receiver, 0.5)
    assert device.limits.packet == limit and not device.failures


def test_a_broker_that_keeps_the_aggregator_from_hearing_itself_still_serves(processes, tmp_path):
    (tmp_path / "acl").write_text("topic read t\n")
    link = dialled(
        processes.mosquitto("allow_anonymous true", f"acl_file {tmp_path}/acl"), echo="t"
    )
    assert link.connected and link.limits == LinkLimits()


def test_a_stalled_handshake_blocks_nothing_and_ends(monkeypatch):
    monkeypatch.setattr(client, "HANDSHAKE_SECONDS", 0.5)
    with socket.create_server(("127.0.0.1", 0)) as mute:
        link = Link(Reactor())
        link.want(Dial(parse_url(f"mqtts://127.0.0.1:{mute.getsockname()[1]}"), (), 300))
        assert link.poll() == [] and link.fault is None
        events = drive(link, lambda: link.fault)
    assert "handshake stalled" in link.fault.cause and cost.FAILED_HANDSHAKE in events


def test_a_handshake_may_take_many_seconds(processes, tmp_path):
    proxy = CountingProxy(processes.mosquitto("allow_anonymous true", *private_authority(tmp_path)))
    delays = [6]
    proxy.meddle = lambda data, way, _: time.sleep(delays.pop() if delays else 0) or data
    endpoint = parse_url(f"mqtts://127.0.0.1:{proxy.port}")
    assert dialled(replace(endpoint, access=Access(tmp_path / "ca.crt")), 5).connected
    proxy.close()


@pytest.mark.parametrize(
    ("code", "words", "how"),
    [
        (1, "allows MQTT 3.1.1", Failure.CUT_OFF),
        (3, "says that it is unavailable", Failure.CUT_OFF),
        (4, "refused the login", Failure.REFUSED),
        (5, "refused the login", Failure.REFUSED),
    ],
)
def test_each_connack_is_reported_for_what_it_is(processes, code, words, how):
    proxy = CountingProxy(processes.mosquitto())
    proxy.meddle = lambda data, way, _: bytes([0x20, 2, 0, code]) if way == "down" else data
    link = dialled(proxy.port)
    assert words in str(link.fault) and link.events[-1] == LinkFailed(how, link.fault.cause)
    assert proxy.connections == 1
    proxy.close()


@pytest.mark.parametrize("version", ["tlsv1.2", "tlsv1.3"])
def test_a_missing_client_certificate_is_named(processes, tmp_path, version, monkeypatch):
    tls = *private_authority(tmp_path), "require_certificate true"
    endpoint = parse_url(f"mqtts://127.0.0.1:{processes.mosquitto('allow_anonymous true', *tls)}")
    endpoint = replace(endpoint, access=Access(tmp_path / "ca.crt"))
    context = endpoint.tls()
    context.maximum_version = {"tlsv1.2": 771, "tlsv1.3": 772}[version]
    monkeypatch.setattr(type(endpoint), "tls", lambda *_, **__: context)
    assert "give --broker-cert and --broker-key" in dialled(endpoint).fault.fix


def test_no_more_than_100_messages_are_in_flight(processes):
    proxy = CountingProxy(processes.mosquitto())
    link, before = dialled(proxy.port), proxy.up
    proxy.meddle = lambda data, way, _: b""  # So that none is acknowledged.
    for _ in range(300):
        link.publish(Publish("t", b"x"))
    drive(link, lambda: proxy.up - before >= 100 * cost.publish_bytes("t", 1))
    assert link.queued == 200 and proxy.up - before == 100 * cost.publish_bytes("t", 1)
    proxy.close()
