"""An agent's peak memory for a large model, split and whole, with real processes.

    python -m benchmarks.split_memory DATA/hapt

Each run has a real aggregator and one agent, and goes through two rounds, the gate and a release.
"""

import argparse
import re
import sys
import tempfile
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from support.processes import Processes

from benchmarks.hapt import HAPT_JOB

MODEL = """\
from covey import layers


def build(x, outputs):
    x = layers.relu(layers.conv(x, 32, 9, stride=4, gain=1.4))
    x = layers.flatten(layers.maximum(layers.relu(layers.conv(x, 64, 5, stride=2, gain=1.4))))
    for _ in range(4):
        x = layers.relu(layers.dense(x, 2048, gain=1.4))
    return layers.dense(x, outputs, gain=0.5, name="head")
"""
SETTINGS = "model.architecture=large.py", "optimiser.name=adam", "optimiser.rate=0.0005"
SETTINGS += "train.rounds=2", "train.steps=32", "train.min_devices=1", "train.deadline=900"


def peak_mb(pid: int) -> float:
    return (
        int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) * 1024 / 1e6
    )


def run(hapt: Path, method: str) -> float:
    with tempfile.TemporaryDirectory() as name:
        fleet = Processes(folder := Path(name))
        (folder / "large.py").write_text(MODEL)
        (folder / "job.toml").write_text(HAPT_JOB)
        flags = [word for key in (*SETTINGS, f"train.method={method}") for word in ("--set", key)]
        try:
            token = fleet.serve(folder / "job.toml", *flags)
            agent = fleet.agent("one", min((hapt / "train").iterdir()), token, "--allow-upload")
            fleet.until(lambda: "round 1: trained" in fleet.log("one"), 900)
            training = peak_mb(agent.pid)
            fleet.until(lambda: "the job is done" in fleet.log("aggregator"), 1800)
            said = re.findall(
                r"the model has .*|it is split .*|release 1 is live", fleet.log("aggregator")
            )
            print(f"{method}: {'; '.join(said)}")
            peak = peak_mb(agent.pid)
            print(f"  the agent took {training:.0f} MB by round 1, and {peak:.0f} MB in all")
            return peak
        finally:
            fleet.stop()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("hapt", type=Path)
    split, whole = (run(parser.parse_args().hapt, method) for method in ("split", "local"))
    print(f"split takes {split / whole:.2f} of the memory")
