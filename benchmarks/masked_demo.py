"""The demo's fleet over real MQTT: plain, then masked while agents are killed in mid-round.

    python benchmarks/masked_demo.py [--seeds 0 1 2] [--kills 6]

An agent gets `kill -9` while it owes a masked update. Every other one stays down until the round
has been merged without it, and the rest are restarted at once. Exits 1 if masks cost 2 points or
more on average, or a masked run's ratio is under 10.
"""

import argparse
import random
import statistics
import sys

from hapt import WATCH_JOB
from real_fleet import real_fleet, settings
from support.processes import covey, covey_json

from simulations.demo import smartwatch


def run(seed, masks, kills):
    chance = random.Random(seed)
    with real_fleet() as fleet:
        folder = fleet.folder
        smartwatch.write_logs(folder)
        (folder / "job.toml").write_text(WATCH_JOB)
        # A shorter deadline gives up on a dead agent sooner.
        keys = f"train.seed={seed}", "train.deadline=100", f"privacy.secure_aggregation={masks}"
        token = fleet.serve(folder / "job.toml", *settings(*keys))
        for wearer in sorted((folder / "fleet").iterdir()):
            fleet.agent(wearer.name, wearer, token)
        for kill in range(kills):

            def owing(after=2 + 50 * kill // kills):
                status = fleet.status
                names = [each.id for each in status.devices if each.state == "training"]
                return status.round >= after and names and (chance.choice(names), status.round)

            name, round = fleet.until(owing, 1200)
            fleet.kill(name)
            if kill % 2 == 0:
                fleet.until(lambda round=round: fleet.status.round > round, 600)
            fleet.start(name)
        fleet.until(lambda: "the job is done" in fleet.log("aggregator"), 2400)
        covey("export", "--state", fleet.state, "-o", folder / "model.onnx")
        accuracy = covey_json("evaluate", folder / "model.onnx", folder / "test")["metrics"][
            "accuracy"
        ]
        status, lost = fleet.status, fleet.log("aggregator").count("merged 7 of 8")
        merged = sum(each.updates["merged"] for each in status.devices)
        print(
            f"seed {seed}, masks {masks}, {kills} kills: accuracy {accuracy:.1%}, ratio "
            f"{status.traffic.ratio:.1f}, {merged} updates merged, {lost} rounds lost a device",
            flush=True,
        )
        return 100 * accuracy, status.traffic.ratio


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=6)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    arguments = parser.parse_args()
    masked = [run(seed, "true", arguments.kills) for seed in arguments.seeds]
    plain = [run(seed, "false", 0) for seed in arguments.seeds]
    cost = statistics.mean(a[0] - b[0] for a, b in zip(plain, masked, strict=True))
    sys.exit(int(cost >= 2 or min(ratio for _, ratio in masked) < 10))
