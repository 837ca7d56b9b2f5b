"""Memory and disk of a real aggregator and a real agent over many rounds of the demo's model.

Beside them: the peak memory of PyTorch training the same model on made-up windows.
"""

import argparse
import subprocess
import sys
from pathlib import Path

from hapt import WATCH_JOB
from real_fleet import disk_mb, memory_mb, real_fleet, settings

from simulations.demo import smartwatch

PYTORCH = """
import torch, pytorch_twins
torch.set_num_threads(1)
model = pytorch_twins.Cnn()
optimiser = torch.optim.SGD(model.parameters(), 0.01, 0.9)
for _ in range(100):
    optimiser.zero_grad()
    outputs = model(torch.randn(32, 128, 6))
    torch.nn.functional.cross_entropy(outputs, torch.randint(6, [32])).backward()
    optimiser.step()
print(next(line.split()[1] for line in open("/proc/self/status") if "VmHWM" in line))
"""

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5000)
    rounds = parser.parse_args().rounds
    with real_fleet() as fleet:
        folder, url = fleet.folder, f"mqtt://127.0.0.1:{fleet.mosquitto()}"
        smartwatch.write_logs(folder)
        (folder / "job.toml").write_text(WATCH_JOB)
        # Two steps a round keep it short. Every candidate ships, so releases are exercised too.
        job = settings("train.rounds=0", "train.min_devices=1", "train.steps=2")
        job += settings("release.rule=always", "release.every=20", "release.keep=10")
        token = fleet.serve(folder / "job.toml", "--broker", url, *job)
        agent, aggregator = (
            fleet.agent("agent", folder / "fleet" / "wearer-01", token),
            fleet.running["aggregator"],
        )
        print("round  agent: RSS MB, peak MB, disk MB  aggregator: RSS MB, disk MB")
        for mark in (rounds // 50, rounds // 10, *range(rounds // 5, rounds + 1, rounds // 5)):
            fleet.until(lambda mark=mark: f"round {mark}: merged" in fleet.log("aggregator"), 3600)
            figures = (
                memory_mb(agent.pid),
                memory_mb(agent.pid, "VmHWM"),
                disk_mb(folder / "agent"),
                memory_mb(aggregator.pid),
                disk_mb(fleet.state),
            )
            print(f"{mark:5}", *(f"{each:10.1f}" for each in figures), flush=True)
    peak = subprocess.check_output([sys.executable, "-c", PYTORCH], cwd=Path(__file__).parent)
    megabytes = int(peak) * 1024 / 1e6
    print(f"PyTorch's peak: {megabytes:.0f} MB, {megabytes / figures[1]:.1f}× the agent's")
