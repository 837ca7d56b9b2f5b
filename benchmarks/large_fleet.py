"""One aggregator and one Mosquitto, with 10,000 devices on their own TLS connections.

They enrol, all take part in three rounds, and install a release. In the last round every update is
sent at the same moment, to find how fast the aggregator checks and stores them.
Exits 1 if anything is lost, or a target is missed.
"""

import argparse
import sys
import time

from real_fleet import broker_of, cpu_seconds, memory_mb, real_fleet, settings  # isort: skip

from broker_rate import broker_rate
from hapt import HAPT_JOB
from stand_ins import stand_ins
from support.processes import covey, covey_json

from aggregator.key_file import KEY_FILE
from aggregator.remote import snapshot
from covey.revision import unpack_revision
from covey.state.folder import load_secret
from covey.wire.token import decode_token

ROUNDS = 3


class Stopwatch:
    """Prints each stage's wall time, and the CPU seconds of each side."""

    def __init__(self, **sides):
        self._sides = sides
        self._last = self._read()
        print(f"{'':32}{'wall s':>8}" + "".join(f"{name + ' CPU':>16}" for name in sides))

    def _read(self):
        cpu = {name: sum(map(cpu_seconds, pids)) for name, pids in self._sides.items()}
        return {"wall": time.monotonic(), **cpu}

    def lap(self, stage):
        before, self._last = self._last, self._read()
        spent = {name: self._last[name] - before[name] for name in before}
        cpu = "".join(f"{spent[name]:16.2f}" for name in self._sides)
        print(f"{stage:32}{spent['wall']:8.2f}{cpu}", flush=True)
        return spent


def per_second(count, seconds):
    """A small fleet's stage can be over between two looks."""
    return f"{count / seconds:,.0f}" if seconds else "too many to time"


def stored(fleet):
    """Updates that another process can read, and so are on disk."""
    with snapshot(fleet.state) as records:
        return len(records.names("answer/round/"))


def run(fleet, devices, processes):
    (fleet.folder / "job.toml").write_text(HAPT_JOB)
    sizes = f"train.min_devices={devices}", f"train.devices_per_round={devices}"
    flags = "--broker", "mosquitto", *settings(*sizes, f"release.every={ROUNDS}", "release.soak=0")
    token = fleet.serve(fleet.folder / "job.toml", *flags)
    server = fleet.running["aggregator"].pid
    broker = broker_of(server)

    def logged(text):
        give_up = time.monotonic() + 90 + devices / 5
        while text not in fleet.log("aggregator"):
            assert fleet.running["aggregator"].poll() is None, fleet.logs()
            assert time.monotonic() < give_up, f'timed out before "{text}"\n{fleet.logs()}'
            time.sleep(0.1)

    with stand_ins(token, devices, processes, held_round=ROUNDS) as load:
        watch = Stopwatch(aggregator=[server], broker=[broker], load=load.pids)
        logged("the model has")
        watch.lap("enrol, and build the model")
        logged("round 1: merged")
        watch.lap("round 1, with the set-up")
        logged("round 2: merged")
        whole = watch.lap("round 2")
        load.until(lambda counts: counts["in_training"] == devices)
        covey("pause", "--state", fleet.state)
        size = load.call("sign")[0]
        watch.lap("round 3: order, and sign")
        load.call("send", 1)  # Each process keeps one back, so that the round stays open.
        while stored(fleet) < devices - processes:
            time.sleep(0.1)
        burst = watch.lap("round 3: take in")
        load.call("send", 0)
        logged("round 3: merged")
        merge = watch.lap("round 3: merge")
        load.until(lambda counts: counts["serving"] == devices)
        watch.lap("gate, canaries and release")
        while fleet.status.serving != {1: devices}:
            time.sleep(1)
        counts, start = load.count(), time.monotonic()
        covey("status", "--state", fleet.state)
        status_seconds = time.monotonic() - start
        alone = broker_rate(decode_token(token), load_secret(fleet.state / KEY_FILE), size)

    status = covey_json("status", "--state", fleet.state)
    with snapshot(fleet.state) as records:
        weights = unpack_revision(records.need_bytes("revision")).plan.size
    merged = sum(each["updates"]["merged"] for each in status["devices"])
    dropped = "dropped" in (fleet.state / "broker" / "broker.log").read_text()
    rate, peak = (devices - processes) / burst["wall"], memory_mb(server, "VmHWM")
    print(f"\n{weights:,} weights; an update is a message of {size:,} bytes")
    print(f"taken in: {rate:,.0f} updates a second", end="; ")
    print(f"{per_second(devices - processes, burst['aggregator'])} for each CPU second")
    both = {name: burst[name] + merge[name] for name in ("wall", "aggregator")}
    print(f"stored and merged: {per_second(devices, both['wall'])} updates a second", end="; ")
    print(f"{per_second(devices, both['aggregator'])} for each CPU second")
    print(f"the broker alone: {alone:,.0f} a second, so the aggregator has {rate / alone:.1%}")
    print(f"a whole round: {per_second(devices, whole['aggregator'])} updates for each CPU second")
    print(
        f"merged {merged:,} of {ROUNDS * devices:,}; devices hold {counts['accepted']:,} receipts"
    )
    print(f"{counts['online']:,} online, after {counts['connections']:,} connections")
    print(f"dropped by the broker: {dropped}; by the aggregator: {status['dropped']}")
    print(f"peak memory: aggregator {peak:.0f} MB, broker {memory_mb(broker, 'VmHWM'):.0f} MB")
    print(f"covey status: {status_seconds:.2f} s")
    lossless = merged == counts["accepted"] == ROUNDS * devices and not dropped
    return lossless and rate >= 2000 and peak < 1000 and status_seconds < 1


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", type=int, default=10_000)
    parser.add_argument("--processes", type=int, default=2, help="that drive the devices")
    options = parser.parse_args()
    with real_fleet() as fleet:
        met = run(fleet, options.devices, options.processes)
    sys.exit(not met)
