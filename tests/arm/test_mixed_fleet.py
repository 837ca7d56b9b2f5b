"""An agent on an emulated Raspberry Pi 3, in a fleet with two on this machine."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support.logs import STATES, job_text, write_log
from support.processes import COVEY, covey, covey_json

from aggregator.fleet.job_list import read_jobs
from aggregator.jobs.history import History
from aggregator.monitoring.lineage import find_release
from aggregator.monitoring.status import read_status
from aggregator.remote import snapshot
from covey.codec import to_bytes
from covey.state.folder import Database

ARM_PYTHON = Path(__file__).parents[2] / ".arm" / "python"
DEVICES = "arm", "x86-0", "x86-1"
ROUNDS = 5
# Between them: seeded weights, kernels' transforms, running statistics, random front ends, masks.
JOBS = {
    "neural": ["model.architecture=cnn", f"train.rounds={ROUNDS}", f"release.every={ROUNDS}"],
    "solved": ["model.architecture=features", "model.options={kernels=40}", "train.rounds=1"],
    "masked": ["model.architecture=features", "privacy.secure_aggregation=true", "train.rounds=1"],
}
PROBABILITIES = """
import json, sys
import numpy as np, onnxruntime
windows = np.random.default_rng(0).normal([12, 305], [2, 12], (20, 8, 2)).astype(np.float32)
sessions = map(onnxruntime.InferenceSession, sys.argv[1:])
print(json.dumps([each.run(None, {"windows": windows})[0].tolist() for each in sessions]))
"""


def flags(name):
    return [word for each in (f"name={name}", *JOBS[name]) for word in ("--set", each)]


def output_of(python, script, *arguments):
    return subprocess.check_output([python, "-c", script, *arguments], text=True, timeout=300)


def status_of(processes, job):
    with snapshot(processes.state) as records:
        return read_status(records, running=True, job=job)


def write_logs(folder):
    """Only the Arm device has seen a stall, so a model can have learned that only from it."""
    write_log(folder / "arm" / "log.csv", 0, rows=400)
    for seed, name in enumerate(DEVICES[1:], 1):
        write_log(folder / name / "log.csv", seed, labels=STATES[:2])
    return folder


def test_arm_and_x86_agents_hold_the_same_weights_bit_for_bit(processes, tmp_path):
    if not ARM_PYTHON.exists():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("run `make arm` for an Arm Python")
    assert output_of(ARM_PYTHON, "import os; print(os.uname().machine)") == "aarch64\n"
    logs, unseen = write_logs(tmp_path / "logs"), write_log(tmp_path / "unseen" / "log.csv", 9)
    (job := tmp_path / "job.toml").write_text(job_text())
    broker = f"mqtt://127.0.0.1:{processes.mosquitto()}"
    token = processes.serve(job, "--broker", broker, *flags("neural"))
    words = "agent", "--id", "arm", "--data", logs / "arm", "--state", tmp_path / "arm"
    processes.start("arm", ARM_PYTHON, *COVEY[1:], *words, COVEY_TOKEN=token)
    for name in DEVICES[1:]:
        processes.agent(name, logs / name, token)
    for name in ("solved", "masked"):
        covey("apply", job, "--state", processes.state, *flags(name))
    processes.until(lambda: all(status_of(processes, name).done for name in JOBS), 300)

    for name in JOBS:
        merged = {each.id: each.updates["merged"] for each in status_of(processes, name).devices}
        assert merged == dict.fromkeys(DEVICES, ROUNDS if name == "neural" else 1), name
    # A device whose steps led to other bits would have been sent the weights whole.
    status = status_of(processes, "neural")
    most_sent = max(each.traffic.by_kind["weights"]["down"] for each in status.devices)
    processes.stop()

    with snapshot(processes.state) as records:
        for listed in read_jobs(records):
            own = listed.records(records)
            released = find_release(own).weights
            weights = to_bytes(History(own).weights(released))
            assert listed.name != "neural" or most_sent < len(weights), processes.logs()
            model = tmp_path / f"{listed.name}.onnx"
            covey("export", "--state", processes.state, "--job", listed.name, "-o", model)
            for name in DEVICES:
                with Database(tmp_path / name, "agent", to_read=True) as held:
                    assert held.get(f"job/{listed.number}/weights/{released.hex()}") == weights
                installed = tmp_path / name / "jobs" / listed.name / "model.onnx"
                assert installed.read_bytes() == model.read_bytes()

    models = [tmp_path / f"{name}.onnx" for name in JOBS]
    for model in models:
        accuracy = covey_json("evaluate", model, unseen)["metrics"]["accuracy"]
        assert accuracy > 0.85, f"{model.name} did not learn what only the Arm device has seen"
    here, there = (output_of(x, PROBABILITIES, *models) for x in (sys.executable, ARM_PYTHON))
    np.testing.assert_allclose(json.loads(there), json.loads(here), atol=1e-3)
