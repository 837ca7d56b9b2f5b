"""Many live connections finish the solved job that `covey init` writes for hapt.

    python benchmarks/live_solved.py DATA/hapt --devices 50000 --workers 3

Each device is the agent's real core, and answers with one subject's real sums and scores. With no
workers, one aggregator and one Mosquitto take them all, and Mosquitto needs a descriptor for each.
The brokers have no TLS and no logins, which `large_fleet.py` measures.
Exits 1 unless every device ends up serving a release that was solved from them all.
"""

import argparse
import resource
import sys
from pathlib import Path

from real_fleet import memory_mb, real_fleet, settings, start_workers  # isort: skip

from large_fleet import Stopwatch
from stand_ins import stand_ins
from support.processes import covey, covey_json

from aggregator.remote import snapshot


def run(fleet, hapt, devices, count, processes):
    covey("init", hapt / "train", cwd=fleet.folder)
    flags = settings(f"train.min_devices={devices}", "train.deadline=1800", "release.soak=0")
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 1 << 17), most))

    def broker_for(name):
        lines = "allow_anonymous true", "max_queued_messages 100000", "max_inflight_messages 500"
        port = fleet.mosquitto(*lines, "log_type warning", name=f"{name}-broker")
        return f"mqtt://127.0.0.1:{port}"

    token = fleet.serve(fleet.folder / "job.toml", "--broker", broker_for("aggregator"), *flags)
    names, patience = start_workers(fleet, count, broker_for) or ["aggregator"], 300 + devices / 10
    servers = [fleet.running[name].pid for name in names]
    brokers = [fleet.running[f"{name}-broker"].pid for name in names]
    idle = [sum(map(memory_mb, side)) for side in (servers, brokers)]

    with stand_ins(token, devices, processes, logs=hapt / "train") as load:
        watch = Stopwatch(servers=servers, brokers=brokers, load=load.pids)
        load.until(lambda counts: counts["online"] == devices, patience)
        watch.lap("enrol")
        fleet.until(lambda: "round 1: merged" in fleet.log("aggregator"), patience)
        solved = watch.lap("send sums, and solve")
        load.until(lambda counts: counts["serving"] == devices, patience)
        fleet.until(lambda: "the job is done" in fleet.log("aggregator"), patience)
        watch.lap("gate, canaries and release")
        online = load.count()["online"]
        peaks = [sum(memory_mb(pid, "VmHWM") for pid in side) for side in (servers, brokers)]

    merged = 0
    for name in names:
        with snapshot(fleet.folder / name) as records:
            merged += len(records.names("contribution/"))
    covey("export", "--state", fleet.state, "-o", model := fleet.folder / "model.onnx")
    accuracy = covey_json("evaluate", model, hapt / "test")["metrics"]["accuracy"]
    print(f"\n{online:,} online, {merged:,} merged; accuracy {accuracy:.1%}")
    print(f"{1e3 * solved['servers'] / devices:.2f} CPU ms for each device's sums")
    for side, peak, before in zip(("servers", "brokers"), peaks, idle, strict=True):
        print(f"{side}: {peak:,.0f} MB, {1e3 * (peak - before) / devices:.1f} kB for each device")
    return online == merged == devices


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("hapt", type=Path)
    parser.add_argument("--devices", type=int, default=10_000)
    parser.add_argument("--workers", type=int, default=0)
    parser.add_argument("--processes", type=int, default=4, help="that drive the devices")
    options = parser.parse_args()
    with real_fleet() as fleet:
        met = run(
            fleet, options.hapt.absolute(), options.devices, options.workers, options.processes
        )
    sys.exit(not met)
