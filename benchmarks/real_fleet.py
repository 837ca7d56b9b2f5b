"""What the benchmarks with real processes share. They borrow the tests' harness."""

import contextlib
import os
import sys
import tempfile
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.path.append(str(Path(__file__).parents[1] / "tests"))
sys.path.insert(0, str(Path(__file__).parents[1]))

from support.processes import COVEY, Processes, children_of, covey


@contextlib.contextmanager
def real_fleet():
    with tempfile.TemporaryDirectory() as folder:
        processes = Processes(Path(folder))
        try:
            yield processes
        finally:
            processes.stop()


def start_workers(fleet, count, broker_for=lambda name: "mosquitto"):
    """Intake workers, each with a broker of its own. Returns their names."""
    names = [f"worker-{each}" for each in range(count)]
    for name in names:
        token = covey("token", "--state", fleet.state, "--worker").stdout.strip()
        flags = "--state", fleet.folder / name, "--id", name, "--broker", broker_for(name)
        fleet.start(name, *COVEY, "gateway", *flags, "--console", "off", COVEY_TOKEN=token)
    if names:
        fleet.until(lambda: sum(bool(each.version) for each in fleet.status.devices) == count)
    return names


def broker_of(pid):
    (broker,) = (each.pid for each in children_of(pid) if each.name() == "mosquitto")
    return broker


def settings(*pairs):
    return [word for pair in pairs for word in ("--set", pair)]


def memory_mb(pid, field="VmRSS"):
    """Resident memory as Linux counts it; VmHWM is its peak. One that has ended has none."""
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return sum(int(line.split()[1]) for line in lines if line.startswith(field)) * 1024 / 1e6


def cpu_seconds(pid):
    """Of all its threads, and of the children that it has waited for."""
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return sum(map(int, fields[11:15])) / os.sysconf("SC_CLK_TCK")


def disk_mb(folder):
    total = 0
    for path in folder.rglob("*"):
        with contextlib.suppress(FileNotFoundError):
            total += path.stat().st_size
    return total / 1e6


def family(pid):
    found = [pid]
    for path in Path(f"/proc/{pid}/task").glob("*/children"):
        found += [each for child in path.read_text().split() for each in family(int(child))]
    return found


class ProcessMeter:
    """The CPU time and peak memory of a process, with all that it starts."""

    def __init__(self, pid):
        self._pid, self.cpu, self.peak_mb = pid, 0.0, 0.0

    def read(self):
        with contextlib.suppress(OSError):  # One of them has just ended.
            pids = family(self._pid)
            self.cpu = max(self.cpu, sum(map(cpu_seconds, pids)))
            # Between its fork and its exec, a child seems to hold all its parent's memory.
            own = {Path(f"/proc/{each}/cmdline").read_bytes(): each for each in pids[::-1]}.values()
            self.peak_mb = max(self.peak_mb, sum(memory_mb(each, "VmHWM") for each in own))
        return self.cpu
