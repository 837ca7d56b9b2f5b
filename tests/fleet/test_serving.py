"""Serving, with a real aggregator, agent and brokers."""

import contextlib
import json
import os
import resource
import sys

import numpy as np
import psutil
import pytest
from support.live import Machine, accuracy, reading
from support.logs import job_text, make_job, write_log
from support.processes import COVEY, covey

from covey.data import Dataset
from covey.datasets import example_spec

# The agent itself, with less patience.
EAGER = """
import covey.cli, covey.data.presence, edge_agent.daemon
edge_agent.daemon._SURVEY_SECONDS = 1
covey.data.presence.LEAST_SILENCE = {silence}
covey.cli.main()
"""


def write_job(processes, rounds, data=""):
    text = (
        job_text(rounds, devices=1, architecture="mlp")
        + "follow = false\n[compression]\nratio = 1\n"
    )
    (processes.folder / "job.toml").write_text(text.replace("[model]", f"{data}\n[model]"))
    return processes.folder / "job.toml"


def start_fleet(processes, *flags, silence=60):
    port = processes.mosquitto(name="uplink")
    token = processes.serve(write_job(processes, 6), "--broker", f"mqtt://127.0.0.1:{port}")
    words = "agent", "--id", "pump", "--state", processes.folder / "pump", *flags
    program = *COVEY[:-2], "-c", EAGER.format(silence=silence)
    return processes.start("pump", *program, *words, COVEY_TOKEN=token)


def test_a_stream_is_served_through_a_shift_a_release_and_broken_sensors(processes, tmp_path):
    local = f"mqtt://127.0.0.1:{(port := processes.mosquitto())}/plant"
    history = write_log(tmp_path / "history.csv")
    flags = "--data", history, "--sensors", f"{local}/#", "--predictions", f"{local}/predictions"
    agent = start_fleet(processes, *flags)
    processes.until(lambda: processes.status.done and (tmp_path / "pump" / ".usual").exists())

    def device():
        return processes.status.devices[0]

    def next_predictions(count):
        start = len(machine.predictions) + 10
        processes.until(lambda: len(machine.predictions) >= start + count)
        return machine.predictions[start : start + count]

    with contextlib.closing(Machine(port)) as machine:
        machine.start()
        for garbage in (b"\xff", b"{", b"[[[]]]", b'{"other": 1}'):
            machine.send(garbage)
        assert accuracy(next_predictions(90)) > 0.9
        assert device().drift is None

        machine.shift, shifted_at = (4, 100), machine.rows
        assert accuracy(next_predictions(90)) < 0.7
        processes.until(lambda: device().drift)
        assert "reads higher" in covey("status", "--state", processes.state).stdout
        assert device().state == "ready" and "could not read" in device().reason

        processes.until(lambda: machine.rows > shifted_at + 1200)
        write_job(processes, 50)
        processes.until(lambda: processes.status.round == 50 and processes.status.done)
        assert accuracy(next_predictions(90)) > 0.9
        processes.until(lambda: device().drift is None)

        for override, words in (({"heat": 400}, "stuck"), ({"heat": -999}, "out of range")):
            machine.override = override
            processes.until(lambda words=words: f'"heat" is {words}' in (device().reason or ""))
            assert (device().state, device().drift) == ("declined", None)
            assert words in next_predictions(1)[0]["sensor_fault"]
        write_job(processes, 51)
        processes.until(lambda: processes.status.waiting == "0 of 1 devices are ready")
        machine.override = {}
        processes.until(lambda: processes.status.round == 51)

        machine.halt()
        ends = list(range(8, machine.rows + 1, 4))
        processes.until(lambda: machine.predictions[-1]["row"] == ends[-1])
    assert [each["row"] for each in machine.predictions] == ends
    releases = [each["release"] for each in machine.predictions]
    assert releases == sorted(releases) and releases[0] < releases[-1]
    if sys.platform == "linux":
        threads = psutil.Process(agent.pid).threads()
        niceness = {os.getpriority(os.PRIO_PROCESS, thread.id) for thread in threads}
        assert niceness == {os.nice(0), min(os.nice(0) + 10, 19)}


@pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit")
def test_growing_logs_are_served_with_no_link_damaged_records_and_a_full_disk(processes, tmp_path):
    log, out, random = write_log(tmp_path / "log.csv"), tmp_path / "out", np.random.default_rng(0)
    state, rows = tmp_path / "pump", 600

    def grow_and_serve(restart=lambda: None):
        nonlocal rows
        with log.open("a") as file:
            for row in range(rows, rows + 120):
                print(*reading(row + 1, random).values(), sep=",", file=file)
        rows += 120
        restart()
        processes.until(lambda: out.exists() and f'"row":{rows},' in out.read_text())

    agent = start_fleet(processes, "--data", log, "--predictions", out)
    processes.until(lambda: processes.status.done and (state / ".followed").exists())
    grow_and_serve()

    for name in ("aggregator", "uplink", "pump"):
        processes.kill(name)
    for journal in state.glob("*-wal"):
        journal.unlink()
    next(state.glob("*.db")).write_bytes(b"junk" * 4096)
    grow_and_serve(restart=lambda: processes.start("pump"))
    processes.says("pump", "The last good model stays in place")

    # With this limit no file can grow, as on a full disk.
    agent, unlimited = processes.running["pump"], resource.RLIM_INFINITY
    resource.prlimit(agent.pid, resource.RLIMIT_FSIZE, (out.stat().st_size + 150, unlimited))

    def free_the_disk():
        processes.says("pump", f"can't write to {out}")
        resource.prlimit(agent.pid, resource.RLIMIT_FSIZE, (unlimited, unlimited))

    grow_and_serve(restart=free_the_disk)

    served = [json.loads(line) for line in out.read_text().splitlines()]
    assert sorted({each["row"] for each in served}) == list(range(604, rows + 1, 4))
    assert accuracy(served) > 0.8


def test_an_agent_fed_by_a_topic_alone_learns_misses_it_and_restarts_on_a_full_disk(processes):
    local = f"mqtt://127.0.0.1:{(port := processes.mosquitto())}/plant"
    flags = "--sensors", f"{local}/pump", "--predictions", f"{local}/predictions"
    agent = start_fleet(processes, *flags, silence=2)

    with contextlib.closing(Machine(port)) as machine:
        machine.start()
        processes.until(lambda: processes.status.done)

    assert processes.status.release
    processes.until(lambda: "may be idle" in (processes.status.devices[0].reason or ""))
    assert processes.status.devices[0].state == "ready"

    processes.kill("pump")
    token = (processes.folder / "pump" / "token").read_text().strip()
    processes.start(
        "pump", "sh", "-c", 'ulimit -f 0; exec "$@"', "sh", *agent.args, COVEY_TOKEN=token
    )
    with contextlib.closing(Machine(port)) as machine:
        machine.start()
        processes.until(lambda: len(machine.predictions) > 150)
    assert machine.predictions[-1]["release"] == processes.status.release


def test_live_readings_outlast_a_job_edit_and_restarts_with_and_without_logs(processes, tmp_path):
    topic = f"mqtt://127.0.0.1:{(port := processes.mosquitto())}/plant/pump"
    agent = start_fleet(processes, "--sensors", topic)
    token = processes.until(lambda: next((tmp_path / "pump").glob("token"), None)).read_text()

    def windows():
        return processes.status.devices[0].windows or 0

    def restart(*flags):
        processes.running["pump"].terminate()
        processes.running["pump"].wait(30)
        processes.start("pump", *agent.args, *flags, COVEY_TOKEN=token.strip())

    def train_on(rounds):
        write_job(processes, rounds, "missing = [-999]")
        processes.until(lambda: processes.status.round == rounds and processes.status.done, 40)

    with contextlib.closing(Machine(port)) as machine:
        machine.start()
        processes.until(lambda: processes.status.done and machine.rows > 1000)

    # Nothing is published from here on, so each further round needs the stored readings.
    train_on(8)
    restart("--data", write_log(tmp_path / "logs" / "log.csv", rows=20))
    train_on(10)
    restart()
    train_on(12)

    processes.kill("pump")
    dataset = Dataset(None, example_spec(make_job()), tmp_path / "pump" / "logs")
    dataset.refresh()
    times = np.concatenate([rows["time"] for rows in dataset.rows()])
    live = np.rint(times[60:] * 10).tolist()  # The log's rows come first.
    assert live == list(range(int(live[0]), machine.rows)) and len(live) > 200
    assert windows() > len(live) // 8


def test_predictions_resume_from_a_renamed_column_once_the_job_has_its_alias(processes, tmp_path):
    logs, out, random = tmp_path / "logs", tmp_path / "out", np.random.default_rng(0)
    start_fleet(processes, "--data", write_log(logs / "1.csv").parent, "--predictions", out)
    processes.until(lambda: processes.status.done and (tmp_path / "pump" / ".followed").exists())
    release = processes.status.release

    def model_check(status):
        flags = "--state", tmp_path / "pump", "--data", logs, "--json"
        checks = json.loads(covey("doctor", *flags, expect=status).stdout)["checks"]
        return next(each for each in checks if each["check"] == "model")

    (logs / "labels.csv").write_text("start,end,label\n1,2,idle\n")
    rows = (",".join(map(str, reading(row, random).values())) for row in range(120))
    (logs / "2.csv").write_text("\n".join(["time,Q,heat,state", *rows, ""]))
    processes.says("pump", 'scoring: "flow" can\'t be found in its newest readings')
    assert '2.csv has no column "flow"' in model_check(1)["fix"]

    write_job(processes, 6, 'aliases = { flow = "Q" }')

    processes.says("pump", "scoring: it has resumed")
    processes.until(lambda: out.exists() and '"row":120,' in out.read_text())
    served = [json.loads(line) for line in out.read_text().splitlines()]
    assert [(each["row"], each["release"]) for each in served] == [
        (n, release) for n in range(8, 121, 4)
    ]
    assert model_check(0)["result"] == "ok"
    assert "labels.csv has no column" not in processes.log("pump")
