"""The demo's fleet on a supervised Mosquitto with TLS: once calm, once under random `kill -9`s."""

import argparse
import collections
import random
import time

from hapt import WATCH_JOB
from real_fleet import real_fleet, settings
from support.processes import children_of, covey, covey_json

from simulations.demo import smartwatch


def run(kills, seed):
    chance, killed = random.Random(seed), collections.Counter()
    with real_fleet() as fleet:
        folder = fleet.folder
        smartwatch.write_logs(folder)
        (folder / "job.toml").write_text(WATCH_JOB)
        # The pause between rounds keeps the run going for as long as the kills take.
        pace = settings(f"train.seed={seed}", f"train.interval={2 if kills else 0}")
        token = fleet.serve(folder / "job.toml", "--broker", "mosquitto", *pace)
        wearers = sorted((folder / "fleet").iterdir())
        for wearer in wearers:
            fleet.agent(wearer.name, wearer, token)
        fleet.until(lambda: fleet.status.round, 600)
        while killed.total() < kills and not (status := fleet.status).done:
            time.sleep(chance.uniform(0, 0.5))
            if killed.total() >= kills * status.round / (status.rounds - 3):
                continue  # The kills are spread over the rounds.
            part = chance.choice(["aggregator", "broker", "agent", "agent"])
            if part == "broker":
                fleet.until(lambda: children_of(fleet.running["aggregator"].pid))[0].kill()
            else:
                name = chance.choice(wearers).name if part == "agent" else part
                fleet.kill(name)
                fleet.start(name)
            killed[part] += 1
        fleet.until(lambda: fleet.status.done, 1200)
        covey("export", "--state", fleet.state, "-o", folder / "model.onnx")
        model, status = (folder / "model.onnx").read_bytes(), fleet.status
        serving = sum((folder / w.name / "model.onnx").read_bytes() == model for w in wearers)
        metrics = covey_json("evaluate", folder / "model.onnx", folder / "test")["metrics"]
        merged = sum(each.updates["merged"] for each in status.devices)
        print(
            f"{killed.total()} kills {dict(killed)}: accuracy {metrics['accuracy']:.2%}, "
            f"{status.round} rounds, {merged} updates merged, release {status.release} on "
            f"{serving} of {len(wearers)} devices, traffic ratio {status.traffic.ratio:.0f}",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    run(0, arguments.seed)
    run(arguments.kills, arguments.seed)
