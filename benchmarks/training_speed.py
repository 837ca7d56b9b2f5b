"""Times one training step beside PyTorch: the same model, weights, batches and optimiser.

    python benchmarks/training_speed.py [--threads 1] [--compile] [MODEL ...]

Both sides take turns, so a noisy machine slows them alike, and each figure is a median. One thread
is timed in CPU time, more in wall time. PyTorch gets the fastest of its optimiser implementations,
with oneDNN on or off. Exits 1 if one thread misses the target: 3× on average and none under 2×.
"""

import argparse
import copy
import itertools
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from pytorch_twins import CHANNELS, CLASSES, ROWS, TWINS, Exported, load

from covey.compiler.plan import compile_plan
from covey.job_file import parse_job
from covey.plan import Plan, Trainer
from covey.profile import Profile

BATCH, STEPS, RATE = 32, 12, 0.01
Batches = list[tuple[np.ndarray, np.ndarray]]


def make_plan(architecture: str) -> tuple[Plan, np.ndarray]:
    # PyTorch's twin neither normalises nor clips, so the plan doesn't either.
    model = {"task": "classify", "architecture": architecture, "normalise": False}
    data = {"channels": [f"c{index}" for index in range(CHANNELS)], "window": ROWS, "target": "y"}
    job = parse_job({"name": "speed", "data": data, "model": model, "optimiser": {"clip": 0}})
    classes = tuple(str(index) for index in range(CLASSES))
    return compile_plan(job, Profile((0,) * CHANNELS, (1,) * CHANNELS, classes), seed=0)


def make_pair(name: str) -> tuple[Plan, np.ndarray, torch.nn.Module]:
    if name in TWINS:
        (plan, weights), model = make_plan(name), TWINS[name]()
        load(model, plan, weights)
        return plan, weights, model
    model = Exported()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "cnn.onnx")
        torch.onnx.export(model.eval(), (torch.zeros(1, ROWS, CHANNELS),), path, verbose=False)
        return *make_plan(str(path)), model.train()


def pytorch_run(
    model: torch.nn.Module, batches: Batches, kind: str, onednn: bool, compiled: bool = False
) -> Callable[[], float]:
    model = copy.deepcopy(model)
    optimiser = torch.optim.SGD(model.parameters(), RATE, momentum=0.9, **{kind: True})
    tensors = [(torch.from_numpy(x), torch.from_numpy(y)) for x, y in batches]

    def forward(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.cross_entropy(model(x), y)

    loss_of = torch.compile(forward) if compiled else forward

    def run() -> float:
        torch.backends.mkldnn.enabled = onednn
        total = 0.0
        for x, y in tensors:
            optimiser.zero_grad()
            loss = loss_of(x, y)
            loss.backward()
            optimiser.step()
            total += loss.item()
        return total / len(tensors)

    return run


def race(runs: dict[str, Callable[[], float]], turns: int, threads: int) -> dict[str, float]:
    """The median milliseconds of one step."""
    clock = time.process_time if threads == 1 else time.perf_counter
    times: dict[str, list[float]] = {name: [] for name in runs}
    for _, (name, run) in itertools.product(range(turns), runs.items()):
        start = clock()
        run()
        times[name].append((clock() - start) / STEPS * 1e3)
        time.sleep(0.02 * (threads > 1))  # Let the last runner's threads stop spinning.
    return {name: statistics.median(each) for name, each in times.items()}


def measure(name: str, threads: int, turns: int, compiled: bool) -> tuple[int, dict[str, float]]:
    random = np.random.default_rng(0)
    shape = (BATCH, ROWS, CHANNELS)
    batches = [
        (random.standard_normal(shape, np.float32), random.integers(0, CLASSES, BATCH))
        for _ in range(STEPS)
    ]
    plan, weights, model = make_pair(name)
    trainer = Trainer(plan, threads=threads)
    runs = {"covey": lambda: trainer.train(weights, batches, RATE)[1]}
    settings = itertools.product(["fused", "foreach"], [True, False])
    eager = {str(each): pytorch_run(model, batches, *each) for each in settings}
    if compiled:
        runs["compiled"] = pytorch_run(model, batches, "fused", True, compiled=True)
    losses = [run() for run in (runs | eager).values()]
    if not np.allclose(losses, losses[0], atol=2e-3):
        sys.exit(f"{name}: the two sides train different models, with losses {losses}")
    heats = race(eager, 3, threads)
    return plan.size, race(
        runs | {"eager": eager[min(heats, key=heats.__getitem__)]}, turns, threads
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("models", nargs="*", default=[*TWINS, "exported"])
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--turns", type=int, default=15)
    parser.add_argument("--compile", action="store_true", help="also time torch.compile")
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    torch.manual_seed(0)

    print(
        "| Model | Weights | Covey, ms | PyTorch eager, ms | Speed |"
        + " torch.compile, ms |" * arguments.compile
    )
    print("|---" * (5 + arguments.compile) + "|")
    ratios = []
    for name in arguments.models:
        size, ms = measure(name, arguments.threads, arguments.turns, arguments.compile)
        ratios.append(ms["eager"] / ms["covey"])
        row = f"| {name} | {size:,} | {ms['covey']:.2f} | {ms['eager']:.2f} | {ratios[-1]:.2f}× |"
        print(row + (f" {ms['compiled']:.2f} |" if arguments.compile else ""), flush=True)
    mean = statistics.geometric_mean(ratios)
    print(f"\nGeometric mean: {mean:.2f}×")
    sys.exit(arguments.threads == 1 and (mean < 3 or min(ratios) < 2))


if __name__ == "__main__":
    main()
