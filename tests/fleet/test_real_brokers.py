"""Brokers with limits, and what a cloud's broker asks of a client."""

import json
import re
import socket
import sys

import pytest
from support.certificates import private_authority
from support.logs import job_text
from support.processes import covey, covey_json, free_port, listening, need, need_mosquitto
from support.proxy import CountingProxy, limit_keepalive

from aggregator.brokers import mosquitto
from aggregator.brokers.supervisor import Supervisor
from covey.errors import CoveyError


def write_job(folder, *lines):
    path = folder / "job.toml"
    path.write_text(job_text(devices=1) + "\n".join(["steps = 3", *lines, ""]))
    return path


def doctor(folder, *flags, expect=0):
    done = covey("doctor", "--state", folder / "new", *flags, "--json", expect=expect)
    checks = json.loads(done.stdout)["checks"]
    return {x["check"]: f"{x['result']}: {x['detail']} {x['fix']}" for x in checks}


def test_a_fleet_works_within_a_brokers_limits_and_names_them(processes, pump_logs, tmp_path):
    proxy = CountingProxy(processes.mosquitto("allow_anonymous true", "max_packet_size 1024"))
    proxy.meddle = limit_keepalive(20)
    job = write_job(tmp_path, "[compression]", "ratio = 1")
    token = processes.serve(job, "--broker", f"mqtt://127.0.0.1:{proxy.port}")
    checks = doctor(tmp_path, "--join", token)
    assert "takes 10" in checks["keepalive"] and "1,024 bytes" in checks["packets"]

    processes.agent("pump", pump_logs / "pump-0", token)
    processes.until(lambda: processes.status.done)
    status = covey_json("status", "--state", processes.state)
    assert "a ping every 10 s" in status["devices"][0]["reason"]
    assert "max_packet_size" in covey("status", "--state", processes.state).stdout
    assert status["devices"][0]["release"] and "closed the connection" not in processes.logs()
    proxy.close()


def test_doctor_finds_a_limit_that_only_devices_meet(processes, tmp_path):
    port = processes.mosquitto()
    token = processes.serve(write_job(tmp_path), "--broker", f"mqtt://127.0.0.1:{port}")
    proxy = CountingProxy(port)
    flags = "--join", token, "--broker", f"mqtt://127.0.0.1:{proxy.port}"
    assert "packets" not in doctor(tmp_path, *flags)
    proxy.meddle = lambda data, *_: proxy.cut() or b"" if len(data) > 4096 else data
    assert "max_packet_size" in doctor(tmp_path, *flags, expect=1)["packets"]
    proxy.close()


def test_a_clouds_broker_through_a_proxy(processes, pump_logs, tmp_path):
    """Mosquitto has AWS IoT Core's limits. HAProxy lets in only the right ALPN or signature."""
    private_authority(tmp_path)
    web, front, web_front, proxy = (free_port() for _ in range(4))
    limits = "max_inflight_messages 100", "message_size_limit 131072", "clientid_prefixes thing-"
    port = processes.mosquitto(
        "allow_anonymous true",
        *limits,
        *(f"listener {web} 127.0.0.1", "protocol websockets", "socket_domain ipv4"),
    )
    pem = tmp_path / "front.pem"
    pem.write_bytes(b"".join((tmp_path / f"broker.{x}").read_bytes() for x in ("crt", "key")))
    (tmp_path / "haproxy.cfg").write_text(
        f"""
        defaults
          timeout connect 5s
          timeout client 1h
          timeout server 1h
        listen mqtt
          bind 127.0.0.1:{front} ssl crt {pem} alpn x-amzn-mqtt-ca
          tcp-request content reject unless {{ ssl_fc_alpn x-amzn-mqtt-ca }}
          server broker 127.0.0.1:{port}
        listen web
          mode http
          bind 127.0.0.1:{web_front} ssl crt {pem}
          http-request deny unless {{ urlp(signature) s3cret }} {{ hdr(x-tenant) acme }}
          server broker 127.0.0.1:{web}
    """.rstrip()
        + "\n"
    )
    (tmp_path / "proxy.conf").write_text(
        f"Port {proxy}\nListen 127.0.0.1\nBasicAuth fleet pw-9\nLogLevel Connect\n"
        f"ConnectPort {front}\nConnectPort {web_front}\n"
    )
    processes.start("haproxy", need("haproxy"), "-db", "-f", tmp_path / "haproxy.cfg")
    processes.start("proxy", need("tinyproxy"), "-d", "-c", tmp_path / "proxy.conf")
    processes.until(lambda: all(map(listening, (front, web_front, proxy))))

    trust, alpn = ("--broker-ca", tmp_path / "ca.crt"), ("--broker-alpn", "x-amzn-mqtt-ca")
    through = "--broker-proxy", f"http://fleet:pw-9@127.0.0.1:{proxy}"
    url = f"mqtts://127.0.0.1:{front}"
    token = processes.serve(
        write_job(tmp_path), "--broker", url, *trust, *alpn, "--broker-client-id", "thing-0"
    )
    named = "--join", token, *trust, "--broker-client-id", "thing-1"
    signed = "--broker", f"wss://127.0.0.1:{web_front}/mqtt?signature=s3cret"
    tenant = "--broker-header", "X-Tenant: acme"
    assert doctor(tmp_path, *named, *alpn, *through)["aggregator"].startswith("ok")
    for flags, words in [
        (("--join", token, *trust, *alpn), "refused the login"),
        (named, "closed the connection"),
        ((*named, *signed), "--broker-header"),
        ((*named, *alpn, "--broker-proxy", f"http://127.0.0.1:{proxy}"), "407"),
    ]:
        assert words in str(doctor(tmp_path, *flags, expect=1))

    processes.agent("pump", pump_logs / "pump-0", token, *named, *signed, *tenant, *through)
    processes.until(lambda: processes.status.done)
    assert f"CONNECT 127.0.0.1:{web_front}" in processes.log("proxy")
    assert not re.search("s3cret|pw-9", processes.log("pump") + processes.log("aggregator"))


def test_a_sensors_broker_has_tls_flags_of_its_own(processes, tmp_path):
    port = processes.mosquitto("allow_anonymous true", *private_authority(tmp_path))
    url, ca = f"mqtts://127.0.0.1:{port}", tmp_path / "ca.crt"
    sensors = "--sensors", f"{url}/readings"
    publisher = (
        "import time; from paho.mqtt.publish import single\n"
        "while not time.sleep(0.1):\n"
        f"  single('readings', '{{}}', hostname='127.0.0.1', port={port},"
        f" tls={{'ca_certs': '{ca}'}})"
    )
    processes.start("publisher", sys.executable, "-c", publisher)
    assert "Check --sensors-ca" in doctor(tmp_path, *sensors, expect=1)["sensors"]
    assert doctor(tmp_path, *sensors, "--sensors-ca", ca, expect=1)["sensors"].startswith("ok")

    token = processes.serve(write_job(tmp_path), "--broker", url, "--broker-ca", ca)
    assert (
        "can't be found"
        in doctor(tmp_path, *sensors, "--join", token, "--broker-ca", ca)["sensors"]
    )


def test_sigterm_ends_an_agent_in_a_stalled_handshake(processes, pump_logs, tmp_path):
    token = processes.serve(
        write_job(tmp_path), "--broker", f"mqtt://127.0.0.1:{processes.mosquitto()}"
    )
    with socket.create_server(("127.0.0.1", 0)) as mute:
        url = f"mqtts://127.0.0.1:{mute.getsockname()[1]}"
        agent = processes.agent("pump", pump_logs / "pump-0", token, "--broker", url)
        with mute.accept()[0]:
            agent.terminate()
            assert agent.wait(30) == 0


def test_a_mosquitto_that_apparmor_keeps_from_its_files_is_explained(tmp_path, monkeypatch):
    """The profile is a stand-in: the real Mosquitto fails in the same words with no file."""
    monkeypatch.setattr(mosquitto, "APPARMOR_PROFILE", tmp_path / "mosquitto")
    assert mosquitto.confinement_advice(tmp_path) == ""
    mosquitto.APPARMOR_PROFILE.touch()
    (folder := tmp_path / "a [b]").mkdir()
    command = [need_mosquitto(), "-c", mosquitto.CONFIG_FILE]
    advice = mosquitto.confinement_advice(folder)
    with pytest.raises(CoveyError) as raised:
        Supervisor(command, folder, ("127.0.0.1", free_port()), "127.0.0.1", advice).start()
    assert f'"{tmp_path}/a \\[b\\]/**" r,' in raised.value.fix
