"""What a default `covey serve` shows to others on its machine, and how far a join token goes."""

import os
import pty
import subprocess
import time
from urllib.parse import urlsplit

import msgspec
import pytest
from paho.mqtt import client as mqtt
from support.console import Console
from support.fleet import Fleet
from support.logs import job_text, make_job
from support.processes import COVEY, Processes, covey, covey_json, wait_for

from covey import children
from covey.events import Save
from covey.state.folder import load_secret
from covey.wire.envelope import Signer
from covey.wire.token import decode_token, password_of
from covey.wire.topics import address_of


@pytest.fixture(scope="module")
def served(tmp_path_factory, pump_logs):
    """A job that one device has finished, with a default token."""
    processes = Processes(tmp_path_factory.mktemp("doors"))
    (job := processes.folder / "job.toml").write_text(job_text(devices=1))
    umask = os.umask(0o022)
    try:
        processes.serve(job)
        processes.token = covey("token", "--state", processes.state).stdout.strip()
        processes.agent("pump", pump_logs / "pump-0", processes.token)
        processes.until(lambda: processes.status.done)
        yield processes
    finally:
        os.umask(umask)
        processes.stop()


@pytest.fixture
def connect():
    """Connects to the fleet's broker, and asks for these topics."""
    clients = []

    def connect(url, user, password, *topics):
        client = mqtt.Client(mqtt.CallbackAPIVersion.VERSION2)
        codes, client.granted = [], []
        client.username_pw_set(user, password)
        client.on_connect = lambda _, __, ___, code, ____: codes.append(code)
        client.on_subscribe = lambda c, _, __, each, ___: c.granted.extend(each)
        client.connect("127.0.0.1", urlsplit(url).port)
        client.loop_start()
        clients.append(client)
        if wait_for(lambda: codes)[0].is_failure:
            return None
        client.subscribe([(name, 1) for name in topics])
        return [not code.is_failure for code in wait_for(lambda: client.granted)]

    yield connect
    for client in clients:
        client.disconnect()
        client.loop_stop()


def test_a_default_token_is_for_ten_devices_and_a_day(served):
    ticket = decode_token(served.token).ticket
    assert ticket.uses == 10 and 0 < ticket.expires - time.time() <= 86_401


def test_tokens_are_listed_cancelled_and_audited(served, pump_logs, tmp_path):
    state = "--state", served.state
    spare = covey_json("token", "--uses", 3, "--expires", "never", *state)
    covey("token", "--cancel", spare["id"], *state)
    flags = "--join", spare["token"], "--data", pump_logs / "pump-1", "--state", tmp_path / "new"
    assert "was cancelled" in covey("doctor", *flags, expect=1).stdout

    listed = {each["id"]: each for each in covey_json("token", "--list", *state)["tokens"]}
    used = listed[decode_token(served.token).ticket.serial.hex()]
    assert (used["state"], used["used"], used["uses"], used["devices"]) == ("live", 1, 10, ["pump"])
    assert (listed[spare["id"]]["state"], listed[spare["id"]]["expires"]) == ("cancelled", None)
    audit = covey_json("audit", *state)["audit"][-2:]
    assert [(each["operation"], each["arguments"]["token"]) for each in audit] == [
        ("token", spare["id"]),
        ("cancel", spare["id"]),
    ]


def test_only_the_metrics_and_the_health_checks_answer_without_the_token(served):
    console = Console(served)
    documents = "status", "devices", "rounds", "releases", "audit", "releases/1/model.onnx"
    for path in (*(f"/api/{each}" for each in documents), "/api/tokens", "/"):
        answer = console.call(path)
        assert answer.status == 401 and b"pump" not in answer.body, path
    for path in ("/metrics", "/healthz", "/readyz"):
        answer = console.call(path)
        assert answer.status == 200, path
        assert not any(word in answer.body for word in (b"pump", b"flow", b"stall"))
    link = covey("token", "--console", "--state", served.state).stdout.strip()
    assert link == f"{console.url}/#token={console.token}"


def test_the_embedded_broker_gives_each_login_its_own_topics_and_strangers_nothing(served, connect):
    token, secret = decode_token(served.token), load_secret(served.folder / "pump" / "device.key")
    own = address_of(Signer(secret).public)
    lanes = f"{own}/d", f"{own}/u", "other/d", "+/d", "other/w", "+/w", "#"
    topics = [f"cv/{token.fleet}/{lane}" for lane in lanes]

    def allowed(user, password):
        granted = connect(token.broker, user, password, *topics)
        return granted and [lane for lane, yes in zip(lanes, granted, strict=True) if yes]

    assert allowed(None, None) is None
    assert allowed("aggregator", token.password) is None and allowed(own, "wrong") is None
    assert allowed("enrol", token.password) == ["other/w"]
    assert allowed(own, password_of(secret)) == [f"{own}/d"]


def test_no_other_user_can_read_the_aggregators_folder(served):
    Console(served).call("/metrics")
    paths = [served.state, *served.state.rglob("*")]
    assert {"console.log", "passwords", "tensorboard"} <= {path.name for path in paths}
    assert [path.name for path in paths if path.stat().st_mode & 0o077] == []


@pytest.mark.parametrize("terminal", [False, True])
def test_serve_prints_a_token_only_to_a_terminal(terminal, tmp_path):
    (job := tmp_path / "job.toml").write_text(job_text())
    ours, theirs = pty.openpty() if terminal else os.pipe()
    words = [*COVEY, "serve", job, "--state", tmp_path / "state"]
    serve = subprocess.Popen(words, stdout=theirs, stderr=theirs)
    os.close(theirs)
    try:
        said = ""
        while "covey token" not in said and "--join" not in said:
            said += (more := os.read(ours, 65536).decode())
            assert more, said
        listed = covey_json("token", "--list", "--state", tmp_path / "state") if terminal else None
    finally:
        children.stop([serve])
        os.close(ours)
    assert ("covey1_" in said, "#token=" in said) == (terminal, terminal)
    assert not terminal or [each["uses"] for each in listed["tokens"]] == [10]


def test_tokens_from_before_they_were_recorded_can_be_cancelled(pump_logs):
    from aggregator.controls import Cancel
    from aggregator.monitoring.tokens import read_tokens

    fleet = Fleet(make_job(devices=9))
    counted = msgspec.msgpack.encode({"count": 2, "cancelled": False})
    fleet.aggregator.store.apply(Save({f"ticket/{b'used'.hex()}": counted}))
    [listed] = read_tokens(fleet.aggregator.records, fleet.world.now)
    assert (listed.used, listed.limits_unknown) == (2, True)

    def joins(name, serial):
        fleet.add(name, pump_logs / "pump-0", fleet.aggregator.token(serial))
        fleet.wait(5)
        return name in [each.id for each in fleet.status.devices]

    fleet.control(Cancel(listed.id))
    fleet.control(Cancel(b"known".hex(), unlisted=True))
    assert (joins("a", b"used"), joins("b", b"known"), joins("c", b"other")) == (False, False, True)
    fleet.control(Cancel("all"))
    assert (joins("d", b"other"), joins("e", b"never seen")) == (False, False)
