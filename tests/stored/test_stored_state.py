"""What users stored with any format version opens whole, and its fleet goes on."""

import hashlib
import shutil
from pathlib import Path

import numpy as np
import pytest
from support.logs import make_job, write_log
from support.processes import covey, covey_json, free_port

from covey.data import Dataset
from covey.state.folder import FORMAT_VERSION


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_stored_fleet_goes_on(version, processes, tmp_path):
    shutil.copytree(Path(__file__).with_name(f"format-{version}"), tmp_path, dirs_exist_ok=True)
    served, state = (tmp_path / "agent" / "model.onnx").read_bytes(), ("--state", processes.state)
    covey("export", *state, "-o", tmp_path / "exported.onnx")
    lineage = covey_json("releases", *state)["releases"]
    assert (tmp_path / "exported.onnx").read_bytes() == served
    assert [each["release"] for each in lineage] == [1, 2]
    assert lineage[1]["file_hash"] == hashlib.sha256(served).hexdigest()

    address, logs = f"127.0.0.1:{free_port()}", write_log(tmp_path / "logs" / "log.csv")
    processes.serve(tmp_path / "job.toml", "--listen", address, "--set", "train.rounds=6")
    processes.agent("agent", logs, "", "--broker", f"mqtt://{address}")
    processes.until(lambda: processes.status.done and processes.status.round == 6)
    (device,) = processes.status.devices
    assert (device.updates["merged"], device.release) == (6, 3)
    assert "damaged" not in processes.log("agent") and "joined" not in processes.log("agent")


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_recorded_rows_are_still_there(version, tmp_path):
    stored = Path(__file__).with_name(f"format-{version}") / "recorded"
    dataset = Dataset(None, make_job(), shutil.copytree(stored, tmp_path / "logs"), held_out=0)
    dataset.refresh()
    assert (len(dataset.train), dataset.train.classes) == (9, ("idle",))
    assert dataset.train.take(np.array([8]))[0].tolist() == [[n, -n] for n in range(32, 40)]
