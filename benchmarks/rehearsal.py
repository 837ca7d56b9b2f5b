"""Rehearses a large fleet on hapt, and says where the time and the memory went.

    python benchmarks/rehearsal.py DATA/hapt [--devices 10000] [--set release.every=100]
    python benchmarks/rehearsal.py DATA/hapt --round-cost 10000 100000
    python benchmarks/rehearsal.py DATA/hapt --solved --devices 1000000 --processes 1

Each device has 64 windows of one subject, and takes 10 steps of the default `cnn` at batch 32, with
100 devices in each of 100 rounds. The first form times all of `covey simulate`, from reading the
logs to writing the report, and exits 1 over 3 minutes or 2 GB, or under 70% in onnxruntime. The
second times rounds 2 to 9 at two sizes of fleet, and exits 1 if they cost over twice as much.
The third runs the job that `covey init` writes, which is solved by ridge regression, and exits 1
unless every device ends up serving the release.
"""

import os

os.environ["OPENBLAS_NUM_THREADS"] = "1"

import argparse
import functools
import subprocess
import sys
import tempfile
import time
import tomllib
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import psutil
from hapt import HAPT_JOB

from covey.events import Notice
from covey.job import Job
from covey.job_file import parse_job
from covey.plan.trainer import onnxruntime
from edge_agent.jobs.installer import Installer
from edge_agent.jobs.work import Install, Installed
from simulations.engine.pools import LocalPool
from simulations.engine.run import running
from simulations.fleet.corpus import read_sources
from simulations.fleet.splits import Partition, Split
from simulations.rehearsal import simulate

SETTINGS = ["train.rounds=100", "train.steps=10", "train.devices_per_round=100"]


@functools.cache
def stopwatch() -> list[float]:
    """From now on, counts this process's CPU time in onnxruntime's runs. Loading is left out."""
    spent = [0.0]

    def timed(method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            began = time.thread_time()
            result = method(*arguments)
            spent[0] += time.thread_time() - began
            return result

        return call

    for name in ("run", "run_with_iobinding"):
        session = onnxruntime.InferenceSession
        setattr(session, name, timed(getattr(session, name)))
    return spent


def timed_task(shared: object, function: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    before = stopwatch()[0]
    return function(shared, *arguments), stopwatch()[0] - before


class TimedPool(LocalPool):
    """A pool that adds its workers' time in onnxruntime to this process's stopwatch."""

    def submit(self, function: Callable[..., Any], shared: object, *arguments: object) -> Any:
        from rehearsal import timed_task  # By this name, the workers can import it.

        return super().submit(timed_task, shared, function, *arguments)

    def result(self, future: Any) -> Any:
        result, seconds = super().result(future)
        stopwatch()[0] += seconds
        return result


def family() -> list[psutil.Process]:
    return [psutil.Process(), *psutil.Process().children(recursive=True)]


def cpu_seconds() -> float:
    return sum(sum(each.cpu_times()[:2]) for each in family())


def peak_megabytes() -> float:
    """The sum of each process's own peak, which is no less than the peak of their sum."""
    statuses = [Path(f"/proc/{each.pid}/status").read_text() for each in family()]
    return sum(int(text.split("VmHWM:")[1].split()[0]) for text in statuses) * 1024 / 1e6


def whole_run(job: Job, hapt: Path, devices: int, pool: TimedPool) -> int:
    inside = stopwatch()
    with tempfile.TemporaryDirectory() as out:
        split = Split(devices, windows=64)
        report = simulate(job, hapt / "train", Path(out), hapt / "test", split=split, pool=pool)
    wall, cpu, memory = (
        time.time() - psutil.Process().create_time(),
        cpu_seconds(),
        peak_megabytes(),
    )
    merged = sum(each.updates["merged"] for each in report.devices)
    print(f"{devices:,} devices, {merged:,} updates, {report.release} releases")
    print(f"accuracy {report.metrics['accuracy']:.1%}, traffic ratio {report.traffic.ratio:.1f}")
    print(f"{wall:.0f} s on {pool.workers} cores, {memory:.0f} MB in all processes")
    print(f"{cpu:.0f} CPU s: {time.process_time():.0f} in the main process")
    print(f"{inside[0]:.0f} CPU s in onnxruntime: {inside[0] / cpu:.0%}")
    return int(wall > 180 or memory > 2000 or inside[0] < 0.7 * cpu)


def initial_job(hapt: Path, settings: list[str]) -> Job:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "covey", "init", str((hapt / "train").resolve())]
        subprocess.run(command, cwd=folder, check=True, capture_output=True)
        return parse_job(tomllib.loads(Path(folder, "job.toml").read_text()), settings)


def solved_run(job: Job, hapt: Path, devices: int, pool: TimedPool) -> int:
    began, counts, install = time.perf_counter(), Counter[str](), Installer.install

    def say(text: str) -> None:
        spent = f"{time.perf_counter() - began:6.0f} s {cpu_seconds():6.0f} CPU s"
        print(f"{spent} {peak_megabytes():6.0f} MB  {text}", flush=True)

    def count(what: str) -> None:
        counts[what] += 1
        if counts[what] % max(1, devices // 20) == 0:
            say(f"{counts[what]:,} devices have {what}")

    def on_notice(notice: Notice) -> None:
        count("joined") if notice.text.endswith(" joined") else say(notice.text)

    def counted_install(installer: Installer, work: Install) -> Installed:
        installed = install(installer, work)
        count("installed the release")
        return installed

    counting = mock.patch.object(Installer, "install", counted_install)
    with tempfile.TemporaryDirectory() as out, counting:
        split, logs = Split(devices, windows=64), (hapt / "train", Path(out), hapt / "test")
        report = simulate(job, *logs, on_notice, split=split, pool=pool)
    serving = sum(each.release == report.release for each in report.devices if each.release)
    traffic = (report.traffic.up + report.traffic.down) / devices
    say(f"{serving:,} of {devices:,} devices serve release {report.release}")
    print(f"accuracy {report.metrics['accuracy']:.1%}, {traffic:,.0f} bytes a device")
    print(f"{report.seconds:,.0f} s of virtual time")
    return int(serving < devices)


def round_cost(job: Job, hapt: Path, devices: int, pool: TimedPool) -> float:
    fleet = Partition(read_sources(hapt / "train", job), Split(devices, windows=64), job.train.seed)
    marks = {0: (time.perf_counter(), cpu_seconds())}
    with running(job, fleet, pool=pool) as run:
        for round in run.rounds():
            marks[round] = time.perf_counter(), cpu_seconds()
            if round == 9:
                break
    wall, cpu = ((marks[9][i] - marks[1][i]) / 8 for i in (0, 1))
    print(
        f"{devices:,} devices: {marks[1][0] - marks[0][0]:.0f} s to enrol and close round 1, then "
        f"{wall:.2f} s and {cpu:.2f} CPU s a round; {peak_megabytes():.0f} MB in all processes",
        flush=True,
    )
    return cpu


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("hapt", type=Path)
    parser.add_argument("--devices", type=int, default=10_000)
    parser.add_argument("--round-cost", type=int, nargs=2, metavar="DEVICES")
    parser.add_argument("--solved", action="store_true")
    parser.add_argument("--processes", type=int, default=psutil.cpu_count())
    parser.add_argument("--set", action="append", default=[], metavar="SECTION.KEY=VALUE")
    args = parser.parse_args()
    job = parse_job(tomllib.loads(HAPT_JOB), SETTINGS + args.set)
    pool = TimedPool(args.processes)
    try:
        if args.solved:
            return solved_run(initial_job(args.hapt, args.set), args.hapt, args.devices, pool)
        if not args.round_cost:
            return whole_run(job, args.hapt, args.devices, pool)
        small, large = (round_cost(job, args.hapt, count, pool) for count in args.round_cost)
        print(f"A round costs {large / small:.2f} times as much.")
        return int(large > 2 * small)
    finally:
        pool.close(at_once=True)


if __name__ == "__main__":
    sys.exit(main())
