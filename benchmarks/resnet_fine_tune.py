"""Fine-tunes the head and last block of a published ResNet-18, in Covey and in PyTorch.

    pip install huggingface_hub safetensors
    python benchmarks/resnet_fine_tune.py

The weights of timm/resnet18.a1_in1k get a new head and are exported with BatchNorm unfolded, so the
last block trains with batch statistics. The images are noisy stripes, whose angle is the class.
Exits 1 if the two loss curves differ by more than 0.001 at any step.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import nn

from covey.compiler.plan import compile_plan
from covey.job_file import parse_job
from covey.plan import Trainer
from covey.profile import Profile

CLASSES, BATCH, RATE = 5, 8, 0.02


class ResidualBlock(nn.Module):
    """Two convolutions and a shortcut, as in ResNet."""

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        stride = width // inputs
        self.conv1, self.bn1 = (
            nn.Conv2d(inputs, width, 3, stride, 1, bias=False),
            nn.BatchNorm2d(width),
        )
        self.conv2, self.bn2 = nn.Conv2d(width, width, 3, 1, 1, bias=False), nn.BatchNorm2d(width)
        projection = nn.Conv2d(inputs, width, 1, stride, bias=False), nn.BatchNorm2d(width)
        self.downsample = nn.Sequential(*projection) if stride > 1 else nn.Identity()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu()))
        return (y + self.downsample(x)).relu()


def published_resnet() -> nn.Sequential:
    model = nn.Sequential()
    model.conv1, model.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64)
    model.relu, model.pool = nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    for index, width in enumerate([64, 128, 256, 512], start=1):
        model.add_module(
            f"layer{index}",
            nn.Sequential(ResidualBlock(max(width // 2, 64), width), ResidualBlock(width, width)),
        )
    model.mean, model.flatten, model.fc = (
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(512, 1000),
    )
    model.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    model.fc = nn.Linear(512, CLASSES)
    return model.eval()


def stripes(random: np.random.Generator, side: int) -> tuple[np.ndarray, np.ndarray]:
    labels = random.integers(0, CLASSES, BATCH)
    angles = (labels * np.pi / CLASSES).reshape(-1, 1, 1, 1)
    rows, columns = np.mgrid[:side, :side]
    waves = np.sin(0.3 * (rows * np.cos(angles) + columns * np.sin(angles)))
    return (waves + random.normal(0, 0.5, (BATCH, 3, side, side))).astype(np.float32), labels


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--side", type=int, default=224, help="of an image, in pixels")
    parser.add_argument("--steps", type=int, default=20)
    arguments = parser.parse_args()
    side = arguments.side
    torch.manual_seed(0)
    torch.set_num_threads(1)
    model = published_resnet()

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "resnet.onnx")
        torch.onnx.export(
            model, (torch.zeros(1, 3, side, side),), path, optimize=False, verbose=False
        )
        table = {
            "name": "resnet",
            "data": {"channels": ["r", "g", "b"], "window": side * side, "target": "angle"},
            "model": {
                "task": "classify",
                "architecture": str(path),
                "normalise": False,
                "freeze": ["*", "!layer4.1", "!fc"],
            },
            "optimiser": {"momentum": 0, "clip": 0},
        }
        profile = Profile((0,) * 3, (1,) * 3, tuple(map(str, range(CLASSES))))
        plan, weights = compile_plan(parse_job(table), profile, seed=0)
    trainer = Trainer(plan)

    model.requires_grad_(False)
    tuned = nn.ModuleList([model.layer4[1], model.fc]).requires_grad_().train()
    optimiser = torch.optim.SGD(tuned.parameters(), RATE, fused=True)
    random, gaps, seconds = np.random.default_rng(0), [], np.zeros(2)
    print(f"{plan.size:,} weights and statistics\n\nstep    Covey  PyTorch")
    for step in range(1, arguments.steps + 1):
        images, labels = stripes(random, side)
        windows = np.ascontiguousarray(images.reshape(BATCH, 3, -1).transpose(0, 2, 1))
        marks = [time.process_time()]
        weights, ours = trainer.train(weights, [(windows, labels)], RATE)
        marks.append(time.process_time())
        optimiser.zero_grad()
        loss = nn.functional.cross_entropy(
            model(torch.from_numpy(images)), torch.from_numpy(labels)
        )
        loss.backward()
        optimiser.step()
        seconds += np.diff([*marks, time.process_time()]) / arguments.steps
        gaps.append(abs(ours - loss.item()))
        print(f"{step:4} {ours:8.5f} {loss.item():8.5f}", flush=True)
    print(f"\nLargest gap: {max(gaps):.1e}")
    print(f"A step: Covey {seconds[0]:.2f} s, PyTorch {seconds[1]:.2f} s")
    sys.exit(max(gaps) > 1e-3)


if __name__ == "__main__":
    main()
