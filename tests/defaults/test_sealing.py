"""Nobody but a device and its aggregator can read what passes between them."""

import copy

import msgspec
import pytest
from msgspec.structs import replace
from paho.mqtt import client as mqtt
from support.fleet import Fleet
from support.gateways import GatewayHost
from support.logs import job_text, make_job, write_log
from support.processes import covey, covey_json

from aggregator.controls import Revoke
from aggregator.fleet.roster import Device
from aggregator.monitoring.lineage import read_model
from covey.errors import GarbageError
from covey.events import Received
from covey.wire.envelope import Signer, encode
from covey.wire.messages import Join, Order, Report, Ticket
from covey.wire.token import Token, join_proof
from covey.wire.topics import address_of, topic


def test_a_subscriber_to_every_topic_reads_nothing(processes, tmp_path):
    port, heard, ready = processes.mosquitto(), [], []
    client = mqtt.Client(mqtt.CallbackAPIVersion.VERSION2)
    client.on_connect = lambda *_: client.subscribe("#", 1)
    client.on_subscribe = lambda *_: ready.append(True)
    client.on_message = lambda _, __, message: heard.append(message.payload)
    client.connect("127.0.0.1", port)
    client.loop_start()
    processes.until(lambda: ready)

    (job := tmp_path / "job.toml").write_text(job_text(devices=1) + "steps = 3\n")
    logs = write_log(tmp_path / "logs" / "log.csv").parent
    token = processes.serve(job, "--broker", f"mqtt://127.0.0.1:{port}", "--console", "off")
    covey("doctor", "--join", token, "--id", "on-trial", "--data", logs, "--state", tmp_path / "x")
    processes.agent("pump-in-oslo", logs, token, "--tag", "owner=mallory")
    processes.until(lambda: processes.status.done)
    client.disconnect()
    client.loop_stop()

    (device,) = covey_json("status", "--state", processes.state)["devices"]
    assert device["tags"] == {"owner": "mallory"} and device["release"] and len(heard) > 10
    telltales = b"on-trial", b"pump-in-oslo", b"mallory", b"stall", b"channels", b"covey."
    assert [each for each in telltales if any(each in payload for payload in heard)] == []


@pytest.fixture
def fleet(pump_logs):
    fleet = Fleet(make_job("train.interval=50", "release.every=1", rounds=8), pump_logs)
    fleet.logs = pump_logs / "pump-0"
    fleet.until(lambda: fleet.round == 2)
    return fleet


def opened_by(fleet, name, messages):
    """What a device can open, with its own key and its token."""
    identity, found = fleet.devices[name].identity, []
    signer = Signer(identity.secret)
    for each in messages:
        for key in identity.token.exchange_key, each.payload[1:33]:
            for box in each.payload[1:], each.payload[33:]:
                try:
                    found.append((each.topic, signer.channel(key).decrypt(each.topic, box)))
                except GarbageError:
                    continue
    return found


def test_no_part_of_any_message_is_in_the_clear_on_either_side_of_a_gateway(pump_logs):
    fleet = Fleet(make_job(devices=2))
    depot = GatewayHost(fleet.aggregator, "depot")
    fleet.add("near", pump_logs / "pump-0", depot.token())
    fleet.add("far", pump_logs / "pump-1")
    fleet.finish()

    assert len({each.topic.split("/")[1] for each in fleet.world.wire}) == 2
    for each in fleet.world.wire:
        plain = encode(fleet.world.read(each))
        assert not any(plain[at : at + 6] in each.payload for at in range(len(plain) - 5))


def test_a_holder_of_the_same_token_opens_only_its_own_messages(fleet):
    own = [each.topic for each in fleet.world.wire if fleet.address("pump-0") in each.topic]
    assert [name for name, _ in opened_by(fleet, "pump-0", fleet.world.wire)] == own
    assert len(fleet.sent(Join)) == 3


def test_a_revoked_device_can_open_nothing_but_its_dismissal(fleet):
    mark = len(fleet.world.wire)
    fleet.control(Revoke("pump-0"))
    fleet.devices["pump-0"].start()
    fleet.finish()

    later = [each for each in fleet.world.wire[mark:] if each.topic[-1] in "dw"]
    readable = {name for name, _ in opened_by(fleet, "pump-0", later)}
    told = [fleet.world.read(each) for each in later if each.topic in readable]
    assert told and len(told) < len(later)
    for each in told:
        if isinstance(each, Order):
            assert each.dismissal and not (each.instruction or each.release or any(each.blobs))
        else:
            assert each.refusal and not each.settings


def test_no_nonce_repeats_when_both_sides_go_back_to_a_backup(fleet):
    hosts = fleet.aggregator, *fleet.devices.values()
    backups = [copy.deepcopy((host.store.rows, host._chance)) for host in hosts]
    for _ in range(2):
        for host, backup in zip(hosts, backups, strict=True):
            host.store.rows, host._chance = copy.deepcopy(backup)
            host.start()
        fleet.wait(100)

    sealed = [each for each in fleet.world.wire if each.topic[-1] in "ud"]
    said = {(each.topic, encode(fleet.world.read(each))) for each in sealed}
    assert len(said) < len(sealed) == len({each.payload[1:13] for each in sealed})


def test_a_release_that_the_aggregator_did_not_sign_is_not_installed(fleet):
    fleet.finish()
    host, device = fleet.devices["pump-0"], fleet.core.fleet.roster.by_name["pump-0"]
    served, earlier = host.model, host.core.run.release._served.previous
    forged = replace(earlier, signature=Signer(b"s" * 32).sign(earlier.signed))
    inbox = host.core.session.inbox
    for step, release in enumerate([replace(earlier, signature=b""), forged, earlier], 1):
        assert host.model == served
        order = Order(device.sent + 100 * step, device.boots[-1], device.heard, release=release)
        host.feed(Received(inbox, fleet.world.seal(inbox, order)))
        fleet.cut_off("pump-0")
        fleet.wait(2)
    assert host.model != served


def signed_by_an_old_agent(secret, name, message):
    body = b"\x01" + msgspec.msgpack.encode(message)
    return Received(name, body + Signer(secret).sign(b"covey\0" + name.encode() + b"\0" + body))


def as_before_sealing(fleet):
    """Leaves both sides with what the last release stored: each other's Ed25519 keys alone."""
    rows = fleet.aggregator.store.rows
    for key in [key for key in rows if key.startswith("device/")]:
        device = msgspec.msgpack.decode(rows[key], type=Device)
        rows[key] = msgspec.msgpack.encode(replace(device, exchange_key=b""))
    for host in fleet.devices.values():
        stored = msgspec.msgpack.decode(host.store.rows["session"])
        kept = {key: stored[key] for key in ("enrolled_with", "seq")}
        host.store.rows["session"] = msgspec.msgpack.encode(kept)
        token = replace(host.identity.token, exchange_key=b"")
        host.identity = type(host.identity)(host.identity.name, host.identity.secret, token)


def test_an_old_agent_needs_upgrading_and_then_goes_on_with_its_cancelled_token(fleet):
    fleet.control(Revoke("pump-2"))
    as_before_sealing(fleet)
    for host in fleet.devices.values():
        host.subscribe(None)
        host.feed = lambda event: None
    mark, old = len(fleet.world.wire), fleet.devices["pump-0"]
    fleet.aggregator.start()
    for seconds in (0, 10, 1000):
        fleet.wait(seconds)
        assert fleet.device("pump-0").state == "outdated"
        assert "needs upgrading" in fleet.device("pump-0").reason
    assert len(fleet.world.wire) == mark

    for host in fleet.devices.values():
        del host.feed
        host.start()
    fleet.finish()
    assert [each.state for each in fleet.status.devices] == ["ready", "ready", "revoked"]
    assert old.model == read_model(fleet.aggregator.records)


def test_only_a_fresh_and_true_report_shows_that_an_agent_went_back_to_the_old_protocol(fleet):
    name = topic(fleet.core.fleet.state.id, fleet.address("pump-0"), "u")
    secret = fleet.world.secret("pump-0")
    for key, seq, outdated in (secret, 1, False), (bytes(32), 999, False), (secret, 999, True):
        fleet.aggregator.feed(signed_by_an_old_agent(key, name, Report(seq, b"boot")))
        assert (fleet.device("pump-0").state == "outdated") is outdated


def test_an_old_agent_that_asks_to_join_is_listed_as_needing_an_upgrade(fleet):
    token, key = fleet.aggregator.token(), Signer(bytes(32)).public
    join = Join("antique", key, token.ticket, join_proof(token.secret, key, "antique"))
    name = topic(token.fleet, address_of(key), "j")
    fleet.aggregator.feed(signed_by_an_old_agent(bytes(32), name, join))

    (refused,) = fleet.status.refused
    assert refused["id"] == "antique" and "needs upgrading" in refused["reason"]
    assert len(fleet.status.devices) == 3


def test_a_key_request_on_a_topic_that_no_device_could_have_gets_no_answer(fleet):
    mark = len(fleet.world.wire)
    fleet.aggregator.feed(Received(topic(fleet.core.fleet.state.id, "#", "j"), b"\x02"))
    assert len(fleet.world.wire) == mark and fleet.status.dropped["garbage"] == 1


def test_a_fleet_goes_on_after_its_key_is_replaced(fleet):
    fleet.until(lambda: fleet.status.release)
    fleet.aggregator.secret = fleet.world.secret("aggregator's second key")
    fleet.aggregator.start()
    fleet.wait(1000)
    assert {each.state for each in fleet.status.devices} == {"offline"}

    for name, host in fleet.devices.items():
        token = fleet.aggregator.token(b"new")
        host.identity = type(host.identity)(name, host.identity.secret, token)
        host.start()
    fleet.finish()
    for host in fleet.devices.values():
        assert host.model == read_model(fleet.aggregator.records)
        assert not any("not installed" in notice for notice in host.notices)


@pytest.mark.parametrize(
    ("command", "flag", "url"),
    [
        ("agent", "--broker-ca", ""),
        ("agent", "--broker-cert", "--broker=ws://127.0.0.1:1"),
        ("doctor", "--broker-ca", ""),
        ("serve", "--broker-ca", "--broker=mqtt://127.0.0.1:1"),
        ("gateway", "--uplink-ca", ""),
    ],
)
def test_a_tls_file_is_refused_for_a_broker_without_tls(command, flag, url, tmp_path, pump_logs):
    (pem := tmp_path / "ca.pem").write_text("")
    (job := tmp_path / "job.toml").write_text(job_text())
    ticket = Ticket(b"serial", 0, 0, gateway=command == "gateway")
    join = "--join", Token("mqtt://127.0.0.1:1", "fleet", bytes(32), ticket, b"secret").encode()
    words = {"serve": (job, "--console", "off"), "gateway": (*join, "--console", "off")}
    words = words.get(command, (*join, "--data", pump_logs / "pump-0"))
    flags = "--state", tmp_path / "state", flag, pem, *filter(None, [url])

    done = covey(command, *words, *flags, expect=1 if command == "doctor" else 2)

    assert "ca.pem is for TLS" in done.stdout + done.stderr
