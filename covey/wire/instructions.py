"""What an order can ask a device to do."""

from typing import Annotated

from msgspec import Meta

from covey.wire.fields import (
    MAX_DEGREE,
    Key,
    Length,
    Name,
    Number,
    Pieces,
    Record,
    Short,
)


class Mask(Record, frozen=True):
    """Makes an instruction the third step of a masked sum: see `covey.privacy.protocol`."""

    sum: Number
    """The id of its first step."""
    group: Annotated[int, Meta(ge=1, le=2**24)]
    size: Number
    """Of the answer's payload, in bytes."""
    length: Length = 1.0
    """Of a usual update times its weight, which sets the round's step size."""
    boxes: Pieces = ()
    """From each neighbour; empty from one that has dropped out."""


class Train(Record, frozen=True, tag=1):
    """Train these weights for a round, and send the change."""

    id: Number
    round: Number
    weights: Short
    rate: float
    update_bytes: Number
    restart: Number = 0
    """Rises when training is reset, which empties each residual."""
    bound: Length | None = None
    """The longest that the update may be."""
    mask: Mask | None = None
    revision: Short = b""
    """The id of the revision to train; empty for the job's first."""


class TrainShare(Train, frozen=True, tag=9):
    """A round, as an intake worker is told of it."""

    devices: Number = 0
    """How many of its own are to train."""


class Score(Record, frozen=True, tag=2):
    """Score these weights, and any rival's, on the held-out windows."""

    id: Number
    weights: Short
    rival: Short = b""
    mask: Mask | None = None
    revision: Short = b""
    rival_revision: Short = b""


class Turn(Record, frozen=True):
    """One exchange within a round or a gate. The order has the reply to the last."""

    index: Number = 0
    answer_bytes: Number = 0
    """For activations. 0 asks for the answer itself."""


class TrainTurn(Train, frozen=True, tag=7):
    """A turn of a round of split learning."""

    turn: Turn = Turn()


class ScoreTurn(Score, frozen=True, tag=8):
    """A turn of a gate, at which the aggregator runs the backs of split models."""

    turn: Turn = Turn()


class Query(Record, frozen=True, tag=3):
    """A question about a device's data."""

    id: Number
    kind: Name
    answer_bytes: Number
    weights: Short = b""
    numbers: Annotated[tuple[float, ...], Meta(max_length=2048)] = ()
    mask: Mask | None = None
    seconds: Annotated[float, Meta(ge=0, le=1e7)] = 0.0
    """How long it is open, if not for the job's deadline. A gateway must answer sooner."""
    revision: Short = b""
    share: Annotated[float, Meta(ge=0, le=1)] = 0.0
    """Of the privacy budget. If it has one, an answer's numbers after the first have length ≤ 1."""
    frame: Annotated[bytes, Meta(max_length=1 << 16)] = b""
    """What else its kind needs: the units of `covey.solver.private`, or tensors' names."""


class Advertise(Record, frozen=True, tag=4):
    """The first step of a masked sum: send fresh keys."""

    id: Number


class Neighbour(Record, frozen=True):
    """Another device's signed keys for a masked sum."""

    identity: Key
    sealing: Key
    masking: Key
    signature: Short


class Share(Record, frozen=True, tag=5):
    """The second step of a masked sum: split the secrets among these neighbours."""

    id: Number
    sum: Number
    threshold: Number
    neighbours: Annotated[tuple[Neighbour, ...], Meta(max_length=MAX_DEGREE)] = ()


class Unmask(Record, frozen=True, tag=6):
    """The last step of a masked sum: reveal one share for each neighbour."""

    id: Number
    sum: Number
    group: Number
    """How many devices' vectors are in the sum."""
    arrived: Annotated[tuple[bool, ...], Meta(max_length=MAX_DEGREE)] = ()
    """Whether each neighbour's is."""


DataInstruction = Train | TrainShare | Score | Query | TrainTurn | ScoreTurn
MaskingStep = Advertise | Share | Unmask
Instruction = DataInstruction | MaskingStep


def weights_of(instruction: Instruction | None) -> list[bytes]:
    """The weights that an instruction needs: its own, then any rival's."""
    if not isinstance(instruction, DataInstruction) or not instruction.weights:
        return []
    return (
        [instruction.weights, instruction.rival]
        if isinstance(instruction, Score) and instruction.rival
        else [instruction.weights]
    )


def revisions_of(instruction: Instruction | None) -> list[bytes]:
    """The revisions that an instruction needs: its own, then any rival's."""
    if isinstance(instruction, Score):
        return [instruction.revision, instruction.rival_revision][: 1 + bool(instruction.rival)]
    return [instruction.revision] if isinstance(instruction, DataInstruction) else []


def room_for(instruction: Instruction | None) -> int:
    """The most bytes that the payload of its answer may have."""
    if isinstance(instruction, DataInstruction) and instruction.mask:
        return instruction.mask.size
    if isinstance(instruction, TrainTurn | ScoreTurn) and instruction.turn.answer_bytes:
        return instruction.turn.answer_bytes
    if isinstance(instruction, Train):
        return instruction.update_bytes
    return instruction.answer_bytes if isinstance(instruction, Query) else 0


def masking_bytes(instruction: Instruction | None) -> int:
    """About what a step of a masked sum costs for the device's neighbours, both ways."""
    if isinstance(instruction, DataInstruction):
        return 50 * len(instruction.mask.boxes) if instruction.mask else 0
    if isinstance(instruction, Share):
        return 220 * len(instruction.neighbours)
    return (
        20 * len(instruction.arrived)
        if isinstance(instruction, Unmask)
        else 160 * bool(instruction)
    )
