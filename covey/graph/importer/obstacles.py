"""What can stand in the way of training a file."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx

from covey.errors import InputError


@dataclass(frozen=True)
class Obstacle:
    """A node of a user's file that can't be trained through, and why."""

    node: str
    operator: str
    reason: str

    @classmethod
    def at(cls, node: onnx.NodeProto, reason: str) -> "Obstacle":
        return cls(node.name or "".join(node.output[:1]), node.op_type, reason)

    def __str__(self) -> str:
        return f'node "{self.node}" ({self.operator}): {self.reason}'


class Unrunnable(InputError):
    """A plan couldn't hold these nodes even if everything below them were frozen."""

    def __init__(self, path: Path, obstacles: Sequence[Obstacle]) -> None:
        super().__init__(
            f"{path} can't be used because of {obstacles[0]}", "Export the model without it."
        )
        self.obstacles = obstacles


class ProbeError(Exception):
    """The model doesn't run on an input of this shape."""


class BadNode(Exception):
    """Carries an `Obstacle` out to where the file's name is known."""


def refusal(node: onnx.NodeProto, reason: str) -> BadNode:
    return BadNode(Obstacle.at(node, reason))
