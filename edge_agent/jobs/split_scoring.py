"""Scores split models, whose backs only the aggregator can run.

The gate's ordinary scoring runs twice. The first time, each front only collects its activations.
The second time, it hands out the outputs that the aggregator made of them. No label travels.
"""

from collections.abc import Callable
from typing import cast

import msgspec
import numpy as np

from covey.algorithms.algorithm import Interim
from covey.algorithms.split import (
    BLOCK_ROWS,
    checksum_of,
    pack_activations,
    require_same,
    settings_of,
)
from covey.codec import Vector, from_bytes
from covey.plan.halves import cut_of
from covey.predictor import Predictor
from covey.revision import Revision
from covey.wire.answers import Scores
from covey.wire.instructions import Turn
from edge_agent.jobs.scoring import Load
from edge_agent.jobs.work import Assess


class _Relay:
    """Stands for a split model."""

    def __init__(
        self, front: Revision, predictor: Predictor, bits: int, outputs: bytes | None
    ) -> None:
        cut = cut_of(front.plan)
        assert cut is not None
        self._predictor, self._bits, self._shape = predictor, bits, cut.outputs
        self._outputs = None if outputs is None else from_bytes(outputs).reshape(-1, *cut.outputs)
        self.metadata, self.checksum = front.plan.metadata, 0
        self._rows, self._blocks = list[np.ndarray](), list[bytes]()

    def __call__(self, windows: np.ndarray) -> np.ndarray:
        self.checksum = checksum_of([windows], self.checksum)
        if self._outputs is not None:
            given, self._outputs = np.split(self._outputs, [len(windows)])
            require_same(len(given), len(windows))
            return given
        self._rows.append(self._predictor(windows))
        if sum(map(len, self._rows)) >= BLOCK_ROWS:
            self.blocks()
        return np.zeros((len(windows), *self._shape), np.float32)

    def blocks(self) -> list[bytes]:
        self._blocks += [pack_activations(self._rows, self._bits)] if self._rows else []
        self._rows.clear()
        return self._blocks


def assess_turn(
    work: Assess, turn: Turn, load: Load, assess: Callable[[Load], Scores]
) -> Scores | Interim:
    outputs = iter(msgspec.msgpack.decode(work.reply, type=list[bytes]) if turn.index else ())
    bits, relays = settings_of(work.job).bits, list[_Relay]()

    def relayed(revision: Revision, weights: Vector) -> Predictor:
        if not revision.whole_id:
            return load(revision, weights)
        relays.append(_Relay(revision, load(revision, weights), bits, next(outputs, None)))
        return cast(Predictor, relays[-1])

    scores, checksums = assess(relayed), b"".join(each.checksum.to_bytes(4) for each in relays)
    if not turn.index:
        return Interim(msgspec.msgpack.encode([each.blocks() for each in relays]), checksums)
    require_same(work.memory, checksums)
    return scores
