"""Real `covey` processes and real brokers, all on loopback, and all ended with the test."""

import json
import os
import random
import shutil
import socket
import subprocess
import sys
import time

import pytest

from aggregator.brokers.mosquitto import find_program
from aggregator.brokers.supervisor import port_fault
from aggregator.monitoring.status import read_status
from aggregator.remote import snapshot
from covey import children
from covey.errors import CoveyError

COVEY = [sys.executable, "-P", "-m", "covey"]


def free_port():
    ports = random.SystemRandom().sample(range(10000, 20000), 50)
    return next(port for port in ports if port_fault("127.0.0.1", port) is None)


def wait_for(condition, seconds=90, what=lambda: ""):
    give_up = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < give_up, f"timed out\n{what()}"
        time.sleep(0.05)
    return result


def listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def need(program):
    if not shutil.which(program) and not os.environ.get("CI"):
        pytest.skip(f"{program} is not installed")
    return program


def need_mosquitto():
    try:
        return find_program()
    except CoveyError:
        if os.environ.get("CI"):
            raise
        pytest.skip("Mosquitto is not installed (apt install mosquitto)")


def covey(*arguments, expect=0, **options):
    done = subprocess.run(
        [*COVEY, *map(str, arguments)], capture_output=True, text=True, timeout=600, **options
    )
    assert done.returncode == expect and "Traceback" not in done.stderr, done.stderr
    return done


def covey_json(*arguments):
    return json.loads(covey(*arguments, "--json").stdout)


def children_of(pid, recursive=False):
    import psutil

    return psutil.Process(pid).children(recursive)


class Processes:
    """Each has a name. Its output goes to `NAME.log`, and an agent's state to the folder `NAME`."""

    def __init__(self, folder):
        self.folder = folder
        self.state = folder / "aggregator"
        self.running = {}
        self._commands = {}
        self._earlier = {}

    def start(self, name, *command, **environment):
        if command:
            self._commands[name] = [str(word) for word in command], environment
        self._earlier[name] = self.log(name)
        command, environment = self._commands[name]
        self.running[name] = children.spawn(command, self.folder / f"{name}.log", environment)
        return self.running[name]

    def kill(self, name):
        self.running[name].kill()
        self.running[name].wait()

    def log(self, name):
        path = self.folder / f"{name}.log"
        return self._earlier.get(name, "") + (path.read_text() if path.exists() else "")

    def logs(self):
        return "\n".join(f"--- {name}\n{self.log(name)[-1500:]}" for name in self.running)

    def until(self, condition, seconds=90):
        return wait_for(condition, seconds, self.logs)

    def says(self, name, text, times=1):
        self.until(lambda: self.log(name).count(text) >= times)

    def serve(self, job, *flags):
        """Starts the aggregator, and returns a join token for any number of devices."""
        times = self.log("aggregator").count("serving ") + 1
        self.start("aggregator", *COVEY, "serve", job, "--state", self.state, *flags)
        self.says("aggregator", "serving ", times)
        return covey("token", "--state", self.state, "--uses", "any").stdout.strip()

    def agent(self, name, data, token, *flags):
        state = self.folder / name
        words = "agent", "--id", name, "--data", data, "--state", state, *flags
        return self.start(name, *COVEY, *words, COVEY_TOKEN=token)

    def mosquitto(self, *lines, name="mosquitto"):
        """A user's own broker, open to all unless `lines` say otherwise. Returns its port."""
        port, config = free_port(), self.folder / f"{name}.conf"
        settings = ["user root"] if os.geteuid() == 0 else []
        settings += ["set_tcp_nodelay true", f"listener {port} 127.0.0.1"]
        config.write_text("\n".join([*settings, *(lines or ["allow_anonymous true"]), ""]))
        self.start(name, need_mosquitto(), "-c", config)
        self.until(lambda: listening(port))
        return port

    @property
    def status(self):
        with snapshot(self.state) as records:
            return read_status(records, running=True)

    def stop(self):
        children.stop(self.running.values())
        for name in self.running:
            assert "Traceback" not in self.log(name), self.log(name)
