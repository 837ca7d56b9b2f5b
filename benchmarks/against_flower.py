"""Covey over Mosquitto beside Flower with PyTorch clients: real processes, on loopback.

    python benchmarks/against_flower.py HAPT FLOWER_VENV [--only SETUP ...]

FLOWER_VENV has flwr==1.42.0 and the CPU build of torch==2.13.0. Both sides get the same windows,
first weights, optimiser, clipping, schedule and server momentum. Flower's gRPC runtime is
deprecated, but the cheaper of its two: SuperLink starts a process for each message.

Where the two differ, Flower has the easier task. Its windows are already cut, it evaluates nothing,
and its messages are unsigned and kept in memory. Covey reads raw logs, seals and stores each
message, and gates and installs six candidates.

CPU is of every process, with Covey's broker; a round's leaves out the first sixth of the rounds.
Memory is the largest resident size, with children. Traffic is TCP payload, through a counting
proxy. What is installed leaves out Python.

Exits 1 if Covey's default misses a target against Flower's gRPC.
"""

import argparse
import re
import subprocess
import sys
import time
import tomllib
from dataclasses import dataclass
from pathlib import Path

from real_fleet import ProcessMeter, disk_mb, real_fleet, settings  # isort: skip

from flower_runs import APP, FlowerRun
from hapt import HAPT_JOB
from support.processes import covey, covey_json, free_port
from support.proxy import CountingProxy

from covey.job_file import parse_job

SETUPS = "flower-grpc", "covey", "covey-lossless", "covey-tls", "flower-superlink"
TARGETS = {"client_ms": 3, "cpu": 3, "client_mb": 4, "disk_mb": 5, "wire_mb": 100}
ROWS = {
    "Devices × rounds": "{0.devices} × {0.rounds}",
    "Accuracy": "{0.accuracy:.1%}",
    "Wall time, s": "{0.wall:.0f}",
    "CPU, whole run, s": "{0.cpu:.0f}",
    "CPU for a device and round, ms": "{0.round_ms:.1f}",
    "…on the device": "{0.client_ms:.1f}",
    "…on the server": "{0.server_ms:.1f}",
    "Peak memory of a device, MB": "{0.client_mb:.0f}",
    "Peak memory of the server, MB": "{0.server_mb:.0f}",
    "Traffic, MB": "{0.wire_mb:.3g}",
    "Installed on a device, MB": "{0.disk_mb:.0f}",
}


@dataclass
class Figures:
    """What one set-up cost, and the accuracy that it reached."""

    devices: int
    rounds: int
    wall: float
    cpu: float
    client_ms: float
    server_ms: float
    client_mb: float
    server_mb: float
    wire_mb: float
    accuracy: float = 0.0
    disk_mb: float = 0.0

    @property
    def round_ms(self):
        return self.client_ms + self.server_ms


class CoveyRun:
    """One run of Covey's aggregator and agents, as processes."""

    def __init__(self, fleet, pairs, logs):
        self._fleet, self._pairs, self._logs = fleet, pairs, logs

    def start(self, tls):
        fleet, job = self._fleet, self._fleet.folder / "job.toml"
        job.write_text(HAPT_JOB)
        port = free_port() if tls else fleet.mosquitto()
        proxy, address = CountingProxy(port), f"127.0.0.1:{port}"
        broker = ["mosquitto", "--listen", address] if tls else [f"mqtt://{address}"]
        flags = "--advertise", f"127.0.0.1:{proxy.port}", *settings(*self._pairs)
        token = fleet.serve(job, "--broker", *broker, *flags)
        servers = [each.pid for each in fleet.running.values()]
        return servers, [fleet.agent(each.name, each, token).pid for each in self._logs], proxy

    def log(self):
        return self._fleet.log("aggregator")

    def done(self):
        return "the job is done" in self.log()

    def accuracy(self, test):
        model = self._fleet.folder / "model.onnx"
        covey("export", "--state", self._fleet.state, "-o", model)
        return covey_json("evaluate", model, test)["metrics"]["accuracy"]


def watch(fleet, run, start, rounds):
    """Steady figures run from the end of the first sixth of the rounds to the end of the run."""
    began, (*sides, proxy) = time.monotonic(), start()
    servers, clients = ([ProcessMeter(pid) for pid in side] for side in sides)
    warm, done = None, False
    while not done:
        time.sleep(0.3)
        assert time.monotonic() < began + 3600 and "Traceback" not in fleet.logs(), fleet.logs()
        round, done = len(re.findall(r"round \d+: merged", run.log())), run.done()
        cpu = [sum(each.read() for each in side) for side in (clients, servers)]
        warm = warm or (round >= max(1, rounds // 6) and (round, cpu))
    proxy.close()
    updates = len(clients) * (rounds - warm[0])
    return Figures(
        len(clients),
        rounds,
        time.monotonic() - began,
        sum(cpu),
        *(1e3 * (end - first) / updates for first, end in zip(warm[1], cpu, strict=True)),
        max(each.peak_mb for each in clients),
        sum(each.peak_mb for each in servers),
        (proxy.up + proxy.down) / 1e6,
    )


def installed_mb(python, *names):
    done = subprocess.run([python, APP / "installed_size.py", *names], capture_output=True)
    return int(done.stdout) / 1e6


def measure(setup, options):
    logs, rounds = sorted((options.hapt / "train").iterdir())[: options.devices], options.rounds
    if setup == "flower-superlink":  # It starts PyTorch anew for each message, which takes seconds.
        logs, rounds = logs[:3], min(rounds, 4)
    pairs = [f"train.rounds={rounds}", f"train.min_devices={len(logs)}", "train.steps=10"]
    pairs += [f"train.seed={options.seed}", *["compression.ratio=1"] * (setup == "covey-lossless")]
    with real_fleet() as fleet:
        if setup.startswith("flower"):
            run = FlowerRun(fleet, options.venv, parse_job(tomllib.loads(HAPT_JOB), pairs), logs)
            start = run.over_grpc if setup == "flower-grpc" else run.over_superlink
            figures = watch(fleet, run, start, rounds)
            figures.disk_mb = installed_mb(options.venv / "bin" / "python", "flwr", "torch")
        else:
            run = CoveyRun(fleet, pairs, logs)
            figures = watch(fleet, run, lambda: run.start(setup == "covey-tls"), rounds)
            folders = "covey", "edge_agent", "aggregator", "edge_gateway", "models", "simulations"
            source = sum(disk_mb(Path(__file__).parents[1] / each) for each in folders)
            figures.disk_mb = source + installed_mb(sys.executable, "covey")
        figures.accuracy = run.accuracy(options.hapt / "test")
    print(f"{setup}: {figures}", file=sys.stderr, flush=True)
    return figures


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("hapt", type=Path)
    parser.add_argument("venv", type=Path, help="an environment with flwr and torch")
    parser.add_argument("--only", nargs="+", choices=SETUPS, default=SETUPS)
    parser.add_argument("--devices", type=int, default=21)
    parser.add_argument("--rounds", type=int, default=60)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    options.hapt, options.venv = options.hapt.absolute(), options.venv.absolute()
    results = {setup: measure(setup, options) for setup in options.only}
    print(f"| | {' | '.join(results)} |\n{'|---' * (len(results) + 1)}|")
    for title, form in ROWS.items():
        print(f"| {title} | {' | '.join(map(form.format, results.values()))} |")
    if (theirs := results.get("flower-grpc")) and (ours := results.get("covey")):
        ratios = {name: getattr(theirs, name) / getattr(ours, name) for name in TARGETS}
        for name, ratio in ratios.items():
            print(f"{name}: {ratio:.1f}× less; the target is {TARGETS[name]}×")
        worse = ours.accuracy < theirs.accuracy - 0.01
        sys.exit(worse or any(ratios[name] < target for name, target in TARGETS.items()))


if __name__ == "__main__":
    main()
