"""A split model is two plans, which both carry its `Cut`.

The *front* is an ordinary plan whose model ends at the cut, and whose targets are the gradients
there. The *whole* has all the tensors and the release, but its step trains only the back, which
takes activations as its windows and gives their `gradient`. Each also has a `forward` graph.
"""

import msgspec
import numpy as np
from msgspec.structs import replace

from covey.plan.record import Plan

CUT, WHOLE = "covey.cut", "covey.whole"
"""In metadata. Only a front has the latter: the id of its whole revision, in hexadecimal."""


class Cut(msgspec.Struct, frozen=True):
    """Where a model is split."""

    at: str
    width: int
    """The activations of one window."""
    front: tuple[str, ...]
    """The front's flat tensors."""
    targets: tuple[int, ...]
    """The shape of a window's target."""
    outputs: tuple[int, ...]
    """That of its first output."""
    train_mb: float
    serve_mb: float
    """About what a device takes to train the front, and to serve the whole."""

    def __str__(self) -> str:
        return (
            f'it is split at "{self.at}": {self.width:,} activations cross for each window. A '
            f"device takes about {self.train_mb:g} MB to train, and {self.serve_mb:g} MB to serve"
        )


def cut_of(plan: Plan) -> Cut | None:
    return msgspec.json.decode(plan.metadata[CUT], type=Cut) if CUT in plan.metadata else None


def in_front(whole: Plan, cut: Cut) -> np.ndarray:
    """For each of the flat weights."""
    return np.repeat([x.name in cut.front for x in whole.tensors], [x.size for x in whole.tensors])


def back_of(whole: Plan, cut: Cut) -> Plan:
    return replace(whole, tensors=tuple(x for x in whole.tensors if x.name not in cut.front))
