"""onnxruntime's sessions. All the simulated devices in a process share one `Runtime`."""

from covey.codec import Vector
from covey.memo import NO_MEMO, Memo
from covey.plan import Plan, Trainer
from covey.predictor import Predictor
from covey.revision import Revision

_WORTH_OPTIMISING = 1 << 19


def _load(model: bytes) -> Predictor:
    """A small model scores its windows in less time than it would take to optimise it."""
    return Predictor(model, optimise=len(model) > _WORTH_OPTIMISING)


class Runtime:
    """Keeps the plan that was last trained loaded, and loads models to score."""

    def __init__(self, provider: str | None = None, threads: int = 1, memo: Memo = NO_MEMO) -> None:
        self._provider, self._threads, self.memo = provider, threads, memo
        self._loaded: tuple[bytes, bytes, Trainer] | None = None

    def trainer(self, plan: Plan) -> Trainer:
        """Revisions that differ only in their data settings share one."""
        if self._loaded is None or self._loaded[:2] != (plan.step, plan.frozen):
            self._loaded = plan.step, plan.frozen, Trainer(plan, self._provider, self._threads)
        return self._loaded[2]

    def predictor(self, revision: Revision, weights: Vector) -> Predictor:
        return self.memo(_load, self.memo(Revision.render, revision, weights, 0, {}))
