"""What an order can ask a device to do."""

from typing import Annotated

from msgspec import Meta

from covey.privacy.graph import MAX_DEGREE
from covey.wire.fields import (
    Key,
    Length,
    Name,
    Number,
    Pieces,
    Record,
    Short,
)


class Mask(Record, frozen=True):
    """Makes a task the third step of a masked sum: see `covey.privacy.protocol`."""

    sum: Number
    """The task number of its first step."""
    group: Annotated[int, Meta(ge=1, le=2**24)]
    size: Number
    """Of the answer's payload, in bytes."""
    length: Length = 1.0
    """Of a usual update times its weight, which sets the round's step size."""
    boxes: Pieces = ()
    """From each neighbour; empty from one that has dropped out."""


class Train(Record, frozen=True, tag=1):
    task: Number
    round: Number
    weights: Short
    rate: float
    update_bytes: Number
    era: Number = 0
    """Rises when training is reset, which empties each residual."""
    bound: Length | None = None
    """The longest that the update may be."""
    mask: Mask | None = None


class Score(Record, frozen=True, tag=2):
    task: Number
    weights: Short
    rival: Short = b""
    mask: Mask | None = None


class Query(Record, frozen=True, tag=3):
    """A question about a device's data."""

    task: Number
    kind: Name
    answer_bytes: Number
    weights: Short = b""
    numbers: Annotated[tuple[float, ...], Meta(max_length=2048)] = ()
    mask: Mask | None = None
    seconds: Annotated[float, Meta(ge=0, le=1e7)] = 0.0
    """How long it is open, if not for the job's deadline. A gateway must answer sooner."""


class Advertise(Record, frozen=True, tag=4):
    task: Number


class Neighbour(Record, frozen=True):
    identity: Key
    sealing: Key
    masking: Key
    signature: Short


class Share(Record, frozen=True, tag=5):
    task: Number
    sum: Number
    threshold: Number
    neighbours: Annotated[tuple[Neighbour, ...], Meta(max_length=MAX_DEGREE)] = ()


class Unmask(Record, frozen=True, tag=6):
    task: Number
    sum: Number
    group: Number
    """How many devices' vectors are in the sum."""
    arrived: Annotated[tuple[bool, ...], Meta(max_length=MAX_DEGREE)] = ()
    """Whether each neighbour's is."""


DataTask = Train | Score | Query
MaskingStep = Advertise | Share | Unmask
Task = DataTask | MaskingStep


def weights_of(task: Task | None) -> list[bytes]:
    """The weights that a task needs: its own, then any rival's."""
    if not isinstance(task, DataTask) or not task.weights:
        return []
    return [task.weights, task.rival] if isinstance(task, Score) and task.rival else [task.weights]


def room_for(task: Task | None) -> int:
    """The most bytes that the payload of its answer may have."""
    if isinstance(task, DataTask) and task.mask:
        return task.mask.size
    if isinstance(task, Train):
        return task.update_bytes
    return task.answer_bytes if isinstance(task, Query) else 0


def masking_bytes(task: Task | None) -> int:
    """About what a step of a masked sum costs for the device's neighbours, both ways."""
    if isinstance(task, DataTask):
        return 50 * len(task.mask.boxes) if task.mask else 0
    if isinstance(task, Share):
        return 220 * len(task.neighbours)
    return 20 * len(task.arrived) if isinstance(task, Unmask) else 160 * bool(task)
