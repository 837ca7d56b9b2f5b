"""One intake worker, and then two, of which one is killed in the middle of a round.

Each has its own Mosquitto. The devices are those of `large_fleet.py`, and all take part in every
round. Exits 1 unless both fleets end with the same weights, and every update was merged.
"""

import argparse
import sys
import time

from real_fleet import broker_of, cpu_seconds, memory_mb, real_fleet, settings, start_workers  # isort: skip

from hapt import HAPT_JOB
from stand_ins import stand_ins
from support.processes import covey_json

from aggregator.jobs.records import Progress
from aggregator.remote import snapshot

ROUNDS, KILLED_IN = 6, 2
TIMED = 3, 6
"""From the end of one round to the end of the other."""


def held_by(folder):
    with snapshot(folder) as records:
        return len(records.names("answer/relayed/"))


def run(fleet, devices, count):
    (fleet.folder / "job.toml").write_text(HAPT_JOB)
    sizes = f"train.min_devices={devices}", f"train.devices_per_round={devices}"
    flags = settings(*sizes, f"train.rounds={ROUNDS}", "release.soak=0")
    token = fleet.serve(fleet.folder / "job.toml", "--broker", "mosquitto", *flags)
    workers, patience = start_workers(fleet, count), 120 + devices / 5

    def cpu_after(round):
        fleet.until(lambda: f"round {round}: merged" in fleet.log("aggregator"), patience)
        pids = {name: fleet.running[name].pid for name in ("aggregator", *workers)}
        pids |= {f"{name}'s broker": broker_of(pids[name]) for name in workers}
        return {name: (cpu_seconds(pid), memory_mb(pid, "VmHWM")) for name, pid in pids.items()}

    with stand_ins(token, devices, 2, held_round=KILLED_IN) as load:
        load.until(lambda counts: counts["in_training"] == devices, patience)
        load.call("sign")
        load.call("send", devices // 4)
        fleet.until(lambda: held_by(fleet.folder / workers[0]))
        if count > 1:
            fleet.kill(workers[0])
            print(f"killed {workers[0]}, which held {held_by(fleet.folder / workers[0]):,} updates")
        load.call("send", 0)
        if count > 1:
            time.sleep(2)
            fleet.start(workers[0])
        before, after = map(cpu_after, TIMED)
        fleet.until(lambda: fleet.status.done, patience)

    merged, rounds = 0, TIMED[1] - TIMED[0]
    for name in workers:
        own = covey_json("status", "--state", fleet.folder / name)["devices"]
        merged += sum(each["updates"]["merged"] for each in own)
        for part in (name, f"{name}'s broker"):
            each = 1e3 * (after[part][0] - before[part][0]) / (rounds * len(own))
            peak = after[part][1]
            print(f"{part}: {len(own):,} devices, {each:.3f} CPU ms an update, {peak:.0f} MB")
    each = 1e3 * (after["aggregator"][0] - before["aggregator"][0]) / (rounds * count)
    with snapshot(fleet.state) as records:
        weights = records.need("progress", Progress).head.hex()
    print(f"aggregator: {each:.0f} CPU ms a round for each worker")
    print(f"merged {merged:,} of {ROUNDS * devices:,}; weights {weights}\n", flush=True)
    return weights, merged


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", type=int, default=2000)
    devices, results = parser.parse_args().devices, []
    for count in (1, 2):
        with real_fleet() as fleet:
            results.append(run(fleet, devices, count))
    sys.exit(results[0] != results[1] or results[0][1] != ROUNDS * devices)
