"""What a job has spent of its privacy budget, as it is stored. `budget` alone writes it."""

import msgspec

from covey.state.records import Records

LEDGER = "privacy/ledger"
LAST_GRAPH = "privacy/graph"
"""The neighbour graph of the latest masked round, for `covey status`."""


class Calibration(msgspec.Struct, frozen=True):
    """How the budget is shared out among rounds and gates. It is fixed before round 1."""

    rounds: int
    turns: int
    """The most rounds in which one device may be chosen."""
    sampling: float
    """The chance of that in each; 1 if the choice is no secret."""
    multiplier: float
    gates: int
    gate_precision: float


class Ledger(msgspec.Struct):
    """The account of one job's epsilon."""

    calibration: Calibration | None = None
    precision: float = 0.0
    """Of the profile's and the gate's releases."""
    slips: float = 0.0
    """The part of delta that went on class names."""
    turns: int = 0
    gates: int = 0
    spent: float = 0.0
    bound: float = 0.0
    """The longest that the next round's updates may be."""
    noise_to_signal: float = 0.0
    devices_needed: int = 0
    parts: float = 0.0
    """How much is spent of a round that takes several sums."""
    merged: int = 0
    """How many devices a round was expected to have."""


def read_ledger(records: Records) -> Ledger:
    return records.get(LEDGER, Ledger) or Ledger()
