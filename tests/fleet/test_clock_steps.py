"""A device with no clock battery starts in the past, and NTP then sets its clock."""

import sys
import time

import pytest
from support.live import Machine
from support.logs import job_text

from aggregator.moments import seconds_of
from covey.state.folder import Database
from covey.state.records import Records

YEAR = 365 * 86400
WITH_A_WRONG_CLOCK = """
import os, runpy, time
right, error, set_right = time.time, float(os.environ["ERROR"]), os.environ["SET_RIGHT"]
time.time = lambda: right() + (0 if os.path.exists(set_right) else error)
runpy.run_module("covey", run_name="__main__")
"""


@pytest.mark.parametrize("error", [-50 * YEAR, YEAR])
def test_both_sides_follow_the_clock_and_go_on(processes, pump_logs, tmp_path, error):
    (job := tmp_path / "job.toml").write_text(job_text(devices=1))
    url = f"mqtt://127.0.0.1:{(port := processes.mosquitto())}"
    switch = tmp_path / "set"

    def start(name, *words):
        command = sys.executable, "-P", "-c", WITH_A_WRONG_CLOCK, *words
        processes.start(name, *command, ERROR=str(error), SET_RIGHT=str(switch))

    processes.agent("pump", pump_logs / "pump-0", processes.serve(job, "--broker", url))
    processes.until(lambda: processes.status.done)
    processes.kill("pump")
    processes.kill("aggregator")
    start("aggregator", "serve", job, "--state", processes.state, "--broker", url)
    live = "--sensors", f"{url}/plant/pump", "--predictions", f"{url}/plant/predictions"
    start("pump", "agent", "--state", tmp_path / "pump", *live)

    def is_now(text, offset=0):
        return abs(seconds_of(text) - offset - time.time()) < 60

    machine = Machine(port)
    machine.override = {"time": None}  # So that each reading takes the time of its arrival.
    machine.start()
    try:
        processes.until(lambda: machine.predictions)
        processes.until(lambda: is_now(processes.status.devices[0].last_contact, error))
        assert is_now(machine.predictions[-1]["time"], error)
        job.write_text(job.read_text() + "roundz = 3\n")  # A refused edit must not end it then.
        processes.says("aggregator", "was not applied")
        switch.touch()
        processes.until(lambda: is_now(machine.predictions[-1]["time"]), 30)
        processes.until(lambda: is_now(processes.status.devices[0].last_contact), 30)
    finally:
        machine.close()
    processes.says("pump", "the clock was set")
    with Database(tmp_path / "pump", "agent", to_read=True) as database:
        meter = Records(database)
        processes.until(lambda: abs(meter.need("meter", dict)["stamp"] - time.time()) < 60, 30)
