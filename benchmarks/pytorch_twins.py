"""The zoo's default models written again in PyTorch, for windows of 128 rows and 6 channels.

Each keeps its parameters in the plan's order, so `load` can give it the plan's weights and the
benchmark can check that both sides do the same work.
"""

from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

if TYPE_CHECKING:  # Flower's clients use these models where Covey is not installed.
    from covey.plan import Plan

ROWS, CHANNELS, CLASSES = 128, 6, 6


class Mlp(nn.Sequential):
    """The zoo's `mlp`."""

    def __init__(self) -> None:
        hidden = nn.Linear(ROWS * CHANNELS, 128), nn.ReLU(), nn.Linear(128, 64), nn.ReLU()
        super().__init__(nn.Flatten(), *hidden, nn.Linear(64, CLASSES))


class Cnn(nn.Module):
    """The zoo's `cnn`."""

    def __init__(self) -> None:
        super().__init__()
        self.conv1 = nn.Conv1d(CHANNELS, 32, 12, stride=4, padding=4)
        self.conv2 = nn.Conv1d(32, 56, 5, stride=2)
        self.conv3 = nn.Conv1d(56, 64, 5, padding=2)
        self.level = nn.Linear(2 * CHANNELS, 48)
        self.head = nn.Linear(64 + 48, CLASSES)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = x.transpose(1, 2).contiguous()
        level = x.mean(2, keepdim=True)
        motion = x - level
        size = (motion.square().mean(2, keepdim=True) + 0.05).sqrt()
        x = self.conv1(motion / size.sqrt()).relu_()
        x = self.conv3(self.conv2(F.pad(x, (1, 2))).relu_()).relu_()
        summary = self.level(torch.cat([level, size], 1).flatten(1)).relu_()
        return self.head(torch.cat([x.amax(2), summary], 1))


class Recurrent(nn.Module):
    """The zoo's recurrent models."""

    def __init__(self, kind: type[nn.GRU | nn.LSTM]) -> None:
        super().__init__()
        self.conv = nn.Conv1d(CHANNELS, 32, 8, stride=4)
        self.recurrent = kind(32, 64)
        self.head = nn.Linear(128, CLASSES)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.conv(F.pad(x.transpose(1, 2), (4, 0))).relu_()
        x = self.recurrent(x.permute(2, 0, 1))[0]
        return self.head(torch.cat([x.mean(0), x[-1]], 1))


class EncoderBlock(nn.Module):
    """As `nn.TransformerEncoderLayer(norm_first=True)`, less its copies to sequence-first order."""

    def __init__(self) -> None:
        super().__init__()
        self.norm1, self.mix, self.output = nn.LayerNorm(48), nn.Linear(48, 144), nn.Linear(48, 48)
        self.norm2, self.widen, self.narrow = nn.LayerNorm(48), nn.Linear(48, 96), nn.Linear(96, 48)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        heads = self.mix(self.norm1(x)).unflatten(2, (3, 2, 24)).permute(2, 0, 3, 1, 4)
        x = x + self.output(F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2))
        return x + self.narrow(self.widen(self.norm2(x)).relu())


class Transformer(nn.Module):
    """The zoo's `transformer`."""

    def __init__(self) -> None:
        super().__init__()
        self.conv = nn.Conv1d(CHANNELS, 48, 16, stride=8)
        self.positions = nn.Embedding(16, 48)
        self.blocks = nn.Sequential(EncoderBlock(), EncoderBlock(), nn.LayerNorm(48))
        self.head = nn.Linear(48, CLASSES)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.conv(F.pad(x.transpose(1, 2), (8, 0))).relu_().transpose(1, 2)
        return self.head(self.blocks((x + self.positions.weight).contiguous()).mean(1))


class Exported(nn.Module):
    """Not a twin: a textbook CNN, which Covey gets as an ONNX file."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            *(nn.Conv1d(CHANNELS, 32, 5, padding=2), nn.ReLU(True), nn.MaxPool1d(2)),
            *(nn.Conv1d(32, 64, 5, padding=2), nn.ReLU(True), nn.MaxPool1d(2)),
            *(nn.Conv1d(64, 64, 5, padding=2), nn.ReLU(True), nn.AdaptiveAvgPool1d(1)),
            *(nn.Flatten(), nn.Linear(64, CLASSES)),
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.layers(x.transpose(1, 2))


TWINS = {
    "mlp": Mlp,
    "cnn": Cnn,
    "gru": lambda: Recurrent(nn.GRU),
    "lstm": lambda: Recurrent(nn.LSTM),
    "transformer": Transformer,
}
_GATES = {3: [1, 0, 2], 4: [0, 2, 3, 1]}
"""Where ONNX keeps each of PyTorch's gates."""


def load(model: nn.Module, plan: "Plan", weights: np.ndarray) -> None:
    ends = np.cumsum([tensor.size for tensor in plan.tensors])
    parts = zip(plan.tensors, np.split(weights, ends[:-1]), strict=True)
    named = {tensor.name: part.reshape(tensor.shape) for tensor, part in parts}
    values = []
    for name, value in named.items():
        layer, _, kind = name.rpartition(".")
        if layer.startswith(("gru", "lstm")):
            for half in np.split(value[0], 2 if kind == "bias" else 1):
                gates = np.split(half, len(half) // 64)
                values.append(np.concatenate([gates[index] for index in _GATES[len(gates)]]))
        elif layer.endswith("query"):
            names = (name.replace("query", part) for part in ("query", "key", "value"))
            values.append(np.concatenate([named[each].T for each in names]))
        elif value.ndim == 3:
            values.append(value.swapaxes(1, 2))
        elif not layer.endswith(("key", "value")):
            values.append(value.T if value.ndim == 2 and "positions" not in name else value)
    with torch.no_grad():
        for parameter, value in zip(model.parameters(), values, strict=True):
            parameter.copy_(torch.as_tensor(value.copy()))
