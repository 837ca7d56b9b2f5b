"""How long a fleet takes to come back when its supervised Mosquitto dies."""

import argparse

from real_fleet import real_fleet, settings  # isort: skip

from hapt import HAPT_JOB
from stand_ins import stand_ins
from support.processes import children_of

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", type=int, default=1000)
    count = parser.parse_args().devices
    with real_fleet() as fleet:
        (fleet.folder / "job.toml").write_text(HAPT_JOB)
        idle = settings(f"train.min_devices={count + 1}")
        token = fleet.serve(fleet.folder / "job.toml", "--broker", "mosquitto", *idle)
        with stand_ins(token, count, processes=1) as load:
            seconds = load.until(lambda counts: counts["online"] == count)
            print(f"{count} devices enrolled in {seconds:.1f} s")
            again = load.count()["connections"] + count
            for child in children_of(fleet.running["aggregator"].pid):
                if child.name() == "mosquitto":
                    child.kill()
            seconds = load.until(lambda c: c["online"] == count and c["connections"] >= again)
            print(f"after kill -9 of the broker, all {count} were back in {seconds:.1f} s")
