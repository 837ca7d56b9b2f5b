"""onnxruntime's sessions. All the simulated devices in a process share one `Runtime`."""

import re
from pathlib import Path

from covey.codec import Vector
from covey.faults import Code, Fault, FaultError
from covey.memo import NO_MEMO, Memo
from covey.plan import Plan, Trainer
from covey.predictor import MEMORY, Predictor
from covey.revision import Revision
from covey.state.files import read_file

_WORTH_OPTIMISING = 1 << 19


def _load(model: bytes) -> Predictor:
    """A small model scores its windows in less time than it would take to optimise it."""
    return Predictor(model, optimise=len(model) > _WORTH_OPTIMISING)


def check_memory(revision: Revision) -> None:
    """Raises `FaultError` if a proposed model took more to run than Linux says is free."""
    if needed := float(revision.plan.metadata.get(MEMORY, 0)):
        free = re.search(rb"MemAvailable: *(\d+)", read_file(Path("/proc/meminfo")) or b"")
        if free and needed > int(free[1]) / 1e3:
            raise FaultError(Fault(Code.TOO_LARGE))


class Runtime:
    """Keeps the plan that was last trained loaded, and loads models to score."""

    def __init__(self, provider: str | None = None, threads: int = 1, memo: Memo = NO_MEMO) -> None:
        self._provider, self._threads, self.memo = provider, threads, memo
        self._loaded: tuple[bytes, bytes, Trainer] | None = None
        self._scored: dict[bytes, Predictor] = {}

    def trainer(self, plan: Plan) -> Trainer:
        """Revisions that differ only in their data settings share one."""
        graphs = plan.step or plan.forward, plan.frozen
        if self._loaded is None or self._loaded[:2] != graphs:
            self._loaded = *graphs, Trainer(plan, self._provider, self._threads)
        return self._loaded[2]

    def predictor(self, revision: Revision, weights: Vector) -> Predictor:
        """The last two small ones are kept: a candidate comes back on canaries, and as a rival."""
        check_memory(revision)
        model = self.memo(Revision.render_head, revision, weights)
        predictor = self._scored.pop(model, None) or self.memo(_load, model)
        if len(model) <= _WORTH_OPTIMISING:
            self._scored = dict([*self._scored.items(), (model, predictor)][-2:])
        return predictor
