"""Fleets of real processes, on real brokers."""

import contextlib
import json
import os
import resource
import signal
import socket
import subprocess
import sys

import pytest
from paho.mqtt import publish
from support.logs import job_text, write_fleet
from support.processes import children_of, covey, covey_json, free_port, listening
from support.proxy import CountingProxy

from covey.wire.endpoint import parse_url
from covey.wire.token import ENROL_USER, decode_token

BARE_SESSION = """
import csv, json, sys
import numpy as np, onnx, onnxruntime
onnx.checker.check_model(sys.argv[1], full_check=True)
session = onnxruntime.InferenceSession(sys.argv[1])
meta = session.get_modelmeta().custom_metadata_map
keys = "covey.channels", "covey.classes", "covey.window"
channels, classes, size = (json.loads(meta[key]) for key in keys)
rows = list(csv.DictReader(open(sys.argv[2])))
windows = [rows[i : i + size] for i in range(0, len(rows) - size + 1, 4)]
windows = [each for each in windows if each[0]["state"] == each[-1]["state"]]
x = np.array([[[row[name] for name in channels] for row in each] for each in windows], np.float32)
said = session.run(None, {session.get_inputs()[0].name: x})[0].argmax(1)
assert "covey" not in sys.modules
print(np.mean([classes[i] == each[0]["state"] for i, each in zip(said, windows)]))
"""


@pytest.fixture
def job(tmp_path):
    path = tmp_path / "job.toml"
    path.write_text(job_text(devices=2))
    return path


def start_agents(processes, logs, token, *flags):
    for name in ("pump-0", "pump-1"):
        processes.agent(name, logs / name, token, *flags)


def test_the_deployment_gives_the_very_model_that_the_rehearsal_did(processes, job, tmp_path):
    logs, test = write_fleet(tmp_path / "logs", 2), write_fleet(tmp_path / "test", 1, first_seed=9)
    token = processes.serve(job, "--exit-when-done")
    start_agents(processes, logs, token)
    assert processes.running["aggregator"].wait(90) == 0
    model = tmp_path / "model.onnx"
    covey("export", "--state", processes.state, "-o", model)
    report = covey_json("simulate", job, logs, "--test", test, "--out", tmp_path / "out")
    for copy in (tmp_path / "out", tmp_path / "pump-0", tmp_path / "pump-1"):
        assert (copy / "model.onnx").read_bytes() == model.read_bytes()

    accuracy = covey_json("evaluate", model, test)["metrics"]["accuracy"]
    bare = [sys.executable, "-c", BARE_SESSION, model, test / "pump-0" / "log.csv"]
    assert float(subprocess.check_output(bare)) == accuracy == report["metrics"]["accuracy"] > 0.9
    predictions = covey_json("predict", model, test)["predictions"]
    assert [predictions[i]["prediction"] for i in (0, -1)] == ["idle", "stall"]

    status = covey_json("status", "--state", processes.state)
    assert (status["round"], status["done"], status["release"]) == (4, True, 1)
    assert [(d["id"], d["release"]) for d in status["devices"]] == [("pump-0", 1), ("pump-1", 1)]
    processes.running["pump-0"].terminate()
    assert processes.running["pump-0"].wait(20) == 0


def test_kill_9_of_each_part_still_ends_in_a_release(processes, job, pump_logs):
    token = processes.serve(job, "--set", "train.rounds=12", "--set", "train.interval=0.3")
    broker = parse_url(decode_token(token).broker)
    processes.kill("aggregator")
    processes.until(lambda: not listening(broker.port))
    start_agents(processes, pump_logs, token)
    processes.says("pump-0", "can't reach the broker")
    processes.start("aggregator")

    processes.until(lambda: processes.status.round >= 2)
    first = children_of(processes.running["aggregator"].pid)[0]
    first.kill()
    # And the next one, while it is still starting.
    processes.until(
        lambda: {*children_of(processes.running["aggregator"].pid)} - {first}
    ).pop().kill()
    for round, name in ((4, "pump-1"), (6, "aggregator")):
        processes.until(lambda round=round: processes.status.round >= round)
        processes.kill(name)
        processes.start(name)
    processes.until(lambda: processes.status.done)
    assert "the broker died" in processes.log("aggregator") and processes.status.release
    assert [each.updates["merged"] for each in processes.status.devices] == [12, 12]

    inbox = f"cv/{decode_token(token).fleet}/stranger"
    junk = [(f"{inbox}/j", b"\xff" * 100), (f"{inbox}/j", b""), (f"{inbox}/j", bytes(200_000))]
    login = {"username": ENROL_USER, "password": decode_token(token).password}
    publish.multiple([(*each, 1, False) for each in junk], broker.host, broker.port, auth=login)
    processes.until(lambda: processes.status.dropped["garbage"] == 3)


def test_a_counting_proxy_agrees_with_the_traffic_figures(processes, job, pump_logs):
    port = processes.mosquitto()
    settings = (
        "train.rounds=20",
        "model.architecture=cnn",
        "compression.ratio=30",
        "link.keepalive=2",
    )
    flags = [word for each in settings for word in ("--set", each)]
    token = processes.serve(job, "--broker", f"mqtt://127.0.0.1:{port}", *flags)
    with contextlib.closing(CountingProxy(port)) as proxy:
        start_agents(processes, pump_logs, token, "--broker", f"mqtt://127.0.0.1:{proxy.port}")
        processes.until(lambda: processes.status.done)
        for name in ("pump-0", "pump-1"):
            processes.running[name].terminate()
            processes.running[name].wait(20)
        processes.until(lambda: {each.state for each in processes.status.devices} == {"offline"})
        traffic = processes.status.traffic
        print(
            f"counted {traffic.up} up, {traffic.down} down; the proxy saw {proxy.up}, {proxy.down}"
        )
        assert (traffic.up, traffic.down) == pytest.approx((proxy.up, proxy.down), rel=0.05)


def test_training_that_lasts_ten_keepalives_keeps_its_connection(
    processes, job, pump_logs, tmp_path
):
    port = processes.mosquitto()
    flags = (
        "--set",
        "link.keepalive=2",
        "--set",
        "train.min_devices=1",
        "--set",
        "train.steps=999999999",
    )
    token = processes.serve(job, "--broker", f"mqtt://127.0.0.1:{port}", *flags)
    with contextlib.closing(CountingProxy(port)) as proxy:
        agent = processes.agent(
            "pump", pump_logs / "pump-0", token, "--broker", f"mqtt://127.0.0.1:{proxy.port}"
        )
        processes.until(lambda: [each.state for each in processes.status.devices] == ["training"])
        connections = proxy.connections
        with pytest.raises(subprocess.TimeoutExpired):
            agent.wait(21)
        assert proxy.connections == connections and processes.status.devices[0].state == "training"
        agent.terminate()
        assert agent.wait(20) == 0


def test_an_agent_outlives_a_full_disk_and_a_damaged_state_file(
    processes, job, pump_logs, tmp_path
):
    token = processes.serve(job)
    start_agents(processes, pump_logs, token)
    processes.until(lambda: processes.status.done)
    model = (tmp_path / "pump-0" / "model.onnx").read_bytes()

    processes.kill("pump-0")
    (tmp_path / "pump-0" / "state.db").write_bytes(os.urandom(9000))
    (tmp_path / "pump-0" / "state.db-wal").unlink()
    processes.start("pump-0")
    processes.says("pump-0", "is damaged")

    # Past this size a write fails as on a full disk. The log is smaller, so it can still be told.
    full, unlimited = processes.running["pump-1"].pid, resource.RLIM_INFINITY
    resource.prlimit(full, resource.RLIMIT_FSIZE, (4000, unlimited))
    job.write_text(job_text(devices=2, rounds=6) + '[release]\nrule = "always"\n')
    processes.says("pump-1", "Free some disk space")
    assert (tmp_path / "pump-1" / "model.onnx").read_bytes() == model
    resource.prlimit(full, resource.RLIMIT_FSIZE, (unlimited, unlimited))
    processes.until(lambda: [each.release for each in processes.status.devices] == [2, 2])


def test_bad_input_gets_a_cause_and_a_fix(processes, job, pump_logs, tmp_path):
    token = processes.serve(job)

    def refused(*arguments, expect=2):
        lines = covey(*arguments, expect=expect, cwd=tmp_path).stderr.strip().splitlines()
        at = next(i for i, line in enumerate(lines) if line.startswith("error: "))
        assert lines[at + 1].startswith("  "), "there is no fix"
        return "\n".join(lines[at:])

    assert "does not exist" in refused("simulate", job, "nowhere")
    assert "does not exist" in refused("agent", "--data", "nowhere", "--join", token)
    assert 'Did you mean "heat"' in refused(
        "simulate", job, pump_logs, "--set", 'data.channels=["haet"]'
    )
    assert 'Did you mean "rounds"' in refused("serve", job, "--set", "train.round=3")
    assert "mistyped" in refused("agent", "--data", pump_logs, "--join", token[:-9])
    assert "has not joined" in refused("agent", "--data", pump_logs)
    assert "already in use" in refused("serve", job, "--state", processes.state)
    assert "no release is live" in refused("export", "--state", processes.state, "-o", "m.onnx")
    assert "no aggregator's state" in refused("status", "--state", "nowhere")
    assert "can't load" in refused("evaluate", job, pump_logs)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        assert "address already in use" in refused("serve", job, "--listen", address)
    processes.kill("aggregator")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        refused("serve", job, "--listen", address, "--state", processes.state)
    assert decode_token(processes.serve(job)).broker == decode_token(token).broker
    nobody = f"mqtt://127.0.0.1:{free_port()}"
    assert "can't reach the broker" in refused("serve", job, "--broker", nobody, expect=1)


def test_the_demo_runs_on_a_mosquitto_given_by_url(processes, tmp_path):
    url, out = f"mqtt://127.0.0.1:{processes.mosquitto()}", tmp_path / "demo"
    quick = "--set", "train.rounds=10", "--set", "train.steps=10"
    report = json.loads(covey("demo", "--out", out, "--broker", url, *quick, "--json").stdout)
    assert report["rounds"] == 10 and report["model"] == str(out / "model.onnx")
    assert report["metrics"]["accuracy"] > max(0.7, report["baselines"]["alone"])
    assert report["traffic"]["dense"] > 10 * (report["traffic"]["up"] + report["traffic"]["down"])
    assert [len(list((out / part).iterdir())) for part in ("fleet", "test")] == [8, 2]


def test_ctrl_c_in_the_demo_leaves_no_process_behind(processes, tmp_path):
    demo = processes.start(
        "demo", sys.executable, "-m", "covey", "demo", "--out", tmp_path / "demo"
    )
    processes.until(lambda: len(children_of(demo.pid)) == 9)
    family = children_of(demo.pid, recursive=True)
    demo.send_signal(signal.SIGINT)
    assert demo.wait(60) == 1 and len(family) >= 10
    processes.until(lambda: not any(each.is_running() for each in family), seconds=5)
