"""A real Home Assistant discovers a real agent's predictions and events."""

import json
import os
import shutil
from pathlib import Path

import pytest
from support.logs import job_text, write_log
from support.processes import covey, free_port

TESTS = Path(__file__).parents[1]
PYTHON = TESTS.parent / ".venv-home-assistant" / "bin" / "python"


def test_home_assistant_shows_predictions_and_events(processes, pump_logs, tmp_path):
    if not PYTHON.exists() and not os.environ.get("CI"):
        pytest.skip("run: make home-assistant")
    port, logs = processes.mosquitto(), shutil.copytree(pump_logs / "pump-0", tmp_path / "logs")
    (home := tmp_path / "home").mkdir()
    (home / "configuration.yaml").touch()
    processes.start(
        "home", PYTHON, "-P", TESTS / "support" / "home_assistant.py", home, port, free_port()
    )
    (job := tmp_path / "job.toml").write_text(
        job_text(devices=1) + '[events]\nclasses = ["stall"]\n'
    )
    token = processes.serve(job)
    processes.agent("pump-0", logs, token, "--home-assistant", f"mqtt://127.0.0.1:{port}")
    processes.says("home", "started")
    processes.until(lambda: processes.status.done)

    def shown():
        lines = [line for line in processes.log("home").splitlines() if line.endswith("}")]
        return {each["entity_id"]: each for each in map(json.loads, lines)}

    def state(entity):
        return shown().get(entity, {}).get("state")

    sensor = "sensor.pump_0_pumps"
    alarm, event = "binary_sensor.pump_0_pumps_alarm", "event.pump_0_pumps_event"
    write_log(logs / "new.csv", seed=7)  # It ends in a stall.
    processes.until(lambda: (state(sensor), state(alarm)) == ("stall", "on"))
    assert shown()[sensor]["attributes"]["release"] == processes.status.release
    processes.until(lambda: shown()[event]["attributes"].get("event_type") == "start", 20)
    assert shown()[event]["attributes"]["kind"] == "stall"

    covey("retire", "pumps", "--state", processes.state)
    processes.until(lambda: [state(each) for each in (sensor, alarm, event)] == [None] * 3)
    assert "mqtt" not in processes.log("home").lower()  # It had no complaint.
