"""Supervised Mosquitto, and brokers of the user's own."""

import socket
import ssl
import stat
import subprocess

import pytest
from cryptography import x509
from msgspec.structs import replace
from paho.mqtt import client as mqtt
from support.certificates import write_certificate
from support.logs import job_text
from support.processes import children_of, covey, covey_json, free_port, need_mosquitto
from support.wiretap import Wiretap, forge

from covey.state.folder import load_secret
from covey.wire.envelope import Signer
from covey.wire.messages import Order, Report
from covey.wire.token import decode_token, password_of
from covey.wire.topics import address_of


@pytest.fixture
def job(tmp_path):
    path = tmp_path / "job.toml"
    path.write_text(job_text(devices=1) + "steps = 3\n[release]\nevery = 2\n")
    return path


@pytest.fixture
def eavesdropper():
    clients = []

    def connect(port, user=None, password=None):
        client = mqtt.Client(mqtt.CallbackAPIVersion.VERSION2)
        client.heard, client.codes = [], []
        if user:
            client.username_pw_set(user, password)
            client.tls_set(cert_reqs=ssl.CERT_NONE)
        client.on_connect = lambda c, _, __, code, ___: (c.codes.append(code), c.subscribe("#"))
        client.on_subscribe = lambda c, *_: c.codes.append("subscribed")
        client.on_message = lambda c, _, message: c.heard.append(
            (message.topic, bytes(message.payload))
        )
        client.connect("127.0.0.1", port)
        client.loop_start()
        clients.append(client)
        return client

    yield connect
    for client in clients:
        client.disconnect()
        client.loop_stop()


def test_a_supervised_mosquitto_from_enrolment_to_revocation(
    processes, job, pump_logs, tmp_path, eavesdropper
):
    need_mosquitto()
    port, state = free_port(), ("--state", processes.state)
    flags = (
        "--broker",
        "mosquitto",
        "--listen",
        f"127.0.0.1:{port}",
        "--advertise",
        f"localhost:{port}",
    )
    text = processes.serve(job, *flags)
    token = decode_token(text)
    certificate = x509.load_pem_x509_certificate(
        ssl.get_server_certificate(("127.0.0.1", port)).encode()
    )
    assert token.broker == f"mqtts://localhost:{port}"
    assert [*certificate.extensions[0].value] == [x509.DNSName("localhost")]

    enroller, guesser = (
        eavesdropper(port, "enrol", token.password),
        eavesdropper(port, "enrol", "guess"),
    )
    processes.until(lambda: "subscribed" in enroller.codes and guesser.codes)
    (tmp_path / "token.txt").write_text(text + "\r\n")
    processes.agent("pump", pump_logs / "pump-0", "", "--join", tmp_path / "token.txt")
    processes.agent("fooled", pump_logs / "pump-1", replace(token, pin=bytes(32)).encode())
    processes.until(lambda: processes.status.done)
    processes.says("fooled", "not the one in the join token")
    assert guesser.codes[0].is_failure and {topic[-2:] for topic, _ in enroller.heard} == {"/w"}

    # A device's own login reaches its own topics and no others.
    secret = load_secret(tmp_path / "pump" / "device.key")
    address = address_of(Signer(secret).public)
    insider = eavesdropper(port, address, password_of(secret))
    processes.until(lambda: "subscribed" in insider.codes)
    for client in (enroller, insider):
        for lane in ("other/u", f"{address}/d", f"{address}/u"):
            client.publish(f"cv/{token.fleet}/{lane}", b"junk", 1).wait_for_publish(10)
    processes.until(lambda: processes.status.dropped["garbage"])
    assert processes.status.dropped["garbage"] == 1 and not insider.heard

    children_of(processes.running["aggregator"].pid)[0].kill()
    assert covey("rollback", *state).stdout.startswith("release 1 is live")
    processes.until(lambda: processes.status.devices[0].release == 1)
    assert [each["state"] for each in covey_json("releases", *state)["releases"]] == [
        "live",
        "rolled back",
    ]
    covey("revoke", "pump", *state)
    processes.says("pump", "revoked")
    latecomer = eavesdropper(port, address, password_of(secret))
    assert processes.until(lambda: latecomer.codes)[0].is_failure

    secrets = [
        processes.state / n
        for n in ("aggregator.key", "state.db", "broker/tls.key", "broker/passwords")
    ]
    secrets += [tmp_path / "pump" / name for name in ("device.key", "token")]
    assert {stat.S_IMODE(path.stat().st_mode) for path in secrets} == {0o600}
    logs = processes.log("aggregator") + processes.log("pump")
    assert not any(
        each in logs for each in ("covey1_", token.password, secret.hex(), password_of(secret))
    )


def test_a_client_with_full_rights_and_no_key_achieves_nothing(
    processes, job, pump_logs, tmp_path, eavesdropper
):
    port = processes.mosquitto()
    text = processes.serve(job, "--broker", f"mqtt://127.0.0.1:{port}")
    stranger = eavesdropper(port)
    processes.until(lambda: "subscribed" in stranger.codes)
    processes.agent("pump", pump_logs / "pump-0", text)
    processes.until(lambda: processes.status.done)
    covey("rollback", "--state", processes.state)
    processes.until(lambda: processes.status.devices[0].release == 1)
    model, before = (tmp_path / "pump" / "model.onnx").read_bytes(), processes.status
    # It is even told what was said, so that its forgeries are right in all but their keys.
    tap = Wiretap(load_secret(processes.state / "aggregator.key"))

    forgeries = 0
    for topic, payload in list(stranger.heard):
        stranger.publish(topic, payload, 1)
        if (message := tap.read(topic, payload)) is None:
            continue
        if isinstance(message, Order | Report):
            message = replace(message, seq=message.seq + 1000)
        stranger.publish(topic, forge(topic, message), 1).wait_for_publish(10)
        forgeries += not topic.endswith(("/d", "/w"))
    processes.until(lambda: processes.status.dropped["garbage"] == forgeries)
    covey("pin", "--state", processes.state)
    assert [(d.id, d.release, d.updates) for d in processes.status.devices] == [
        (d.id, d.release, d.updates) for d in before.devices
    ]
    assert (tmp_path / "pump" / "model.onnx").read_bytes() == model
    assert processes.log("pump").count("serving release") == 3


def test_a_new_aggregator_key_needs_only_a_new_token(processes, job, pump_logs):
    processes.agent("pump", pump_logs / "pump-0", processes.serve(job))
    processes.until(lambda: processes.status.done)
    processes.kill("aggregator")
    processes.kill("pump")
    assert covey("rollback", "--state", processes.state).stdout.startswith("release 1 is live")
    (processes.state / "aggregator.key").unlink()
    processes.agent("pump", pump_logs / "pump-0", processes.serve(job))
    processes.until(lambda: [each.release for each in processes.status.devices] == [1])


# To a clock that says 1970 a certificate is not yet valid, and a year ahead it has expired.
@pytest.mark.parametrize("days", [(20_000, 20_090), (-400, -310)])
def test_your_own_broker_with_a_password_certificates_websockets_and_a_wrong_clock(
    days, processes, job, pump_logs, tmp_path
):
    need_mosquitto()
    authority = write_certificate(tmp_path, "ca")
    write_certificate(tmp_path, "broker", authority, days)
    write_certificate(tmp_path, "client", authority)
    write_certificate(tmp_path, "unrelated")
    subprocess.run(
        ["mosquitto_passwd", "-c", "-b", tmp_path / "users", "fleet", "p@ss"], check=True
    )
    tls = [
        f"cafile {tmp_path}/ca.crt",
        f"certfile {tmp_path}/broker.crt",
        f"keyfile {tmp_path}/broker.key",
    ]
    web = free_port()
    port = processes.mosquitto(
        *tls,
        "require_certificate true",
        f"password_file {tmp_path}/users",
        f"listener {web} 127.0.0.1",
        "protocol websockets",
        "socket_domain ipv4",
        *tls,
    )
    trust = "--broker-ca", tmp_path / "ca.crt"
    identity = "--broker-cert", tmp_path / "client.crt", "--broker-key", tmp_path / "client.key"
    token = processes.serve(
        job, "--broker", f"mqtts://fleet:p%40ss@127.0.0.1:{port}", *trust, *identity
    )
    assert decode_token(token).broker == f"mqtts://127.0.0.1:{port}"
    logs = pump_logs / "pump-0"
    processes.agent("web", logs, token, "--broker", f"wss://fleet:p%40ss@127.0.0.1:{web}", *trust)
    processes.agent("anonymous", logs, token, *trust, *identity)
    processes.agent("wary", logs, token, "--broker-ca", tmp_path / "unrelated.crt", *identity)
    processes.until(lambda: processes.status.done)
    processes.says("anonymous", "refused the login")
    processes.says("wary", "certificate is refused")
    assert [each.id for each in processes.status.devices] == ["web"]
    assert "this clock is wrong" in processes.log("web")
    assert "p@ss" not in processes.logs() and "p%40ss" not in processes.logs()


def test_the_embedded_broker_listens_on_ipv6(processes, job):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6")
    processes.serve(job, "--listen", f"[::1]:{(port := free_port())}", "--console", "off")
    socket.create_connection(("::1", port)).close()
