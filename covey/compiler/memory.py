"""Estimates the memory that a graph takes in onnxruntime, beyond what that takes itself."""

from collections import Counter
from collections.abc import Iterable

from covey.graph.selection import Selection
from covey.graph.step import build_step
from covey.graph.tensor import BATCH, Tensor, walk
from covey.job import Job

_ARENA = 2.5
"""Resident memory for each live byte. onnxruntime keeps what its first step took, and then takes
one more block, laid out for the steps that follow."""
_GRAM_COPIES = 8
"""Of a solved head's Gram matrix, at most, while a device factors it."""


def step_memory(job: Job, loss: Tensor, chosen: Selection, batch: int) -> int:
    step = build_step(loss, chosen.trained, chosen.statistics, job.optimiser)
    # Frozen tensors are in the plan too, and the agent keeps the weights it started from.
    copies = sum(4 * x.size for x in (*chosen.frozen, *chosen.trained))
    heads = (x for x in chosen.trained if x.node.attributes.get("part") == "weight")
    copies += sum(_GRAM_COPIES * 8 * (1 + sum(x.shape)) ** 2 for x in heads)
    return graph_memory(step.outputs.values(), batch) + copies


def graph_memory(outputs: Iterable[Tensor], batch: int) -> int:
    """From the most bytes alive at once, if tensors are freed after use."""

    def storage(x: Tensor) -> Tensor:
        return x.node.inputs[0] if x.node.op == "Reshape" else x

    def size(x: Tensor) -> int:
        return x.dtype.itemsize * (x.size if x.size % BATCH else x.size // BATCH * batch)

    nodes = [node for node in walk(outputs) if node.op != "Reshape"]
    uses = Counter(storage(x) for node in nodes for x in node.inputs)
    alive = peak = 0
    for node in nodes:
        if node.inputs:
            alive += sum(size(y) for y in node.outputs if uses[y])
            peak = max(peak, alive)
        for x in map(storage, node.inputs):
            uses[x] -= 1
            alive -= size(x) if x.node.inputs and not uses[x] else 0
    leaves = {n.attributes.get("name", n): n.outputs[0] for n in nodes if not n.inputs}
    return round(peak * _ARENA) + sum(map(size, leaves.values()))
