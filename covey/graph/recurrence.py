"""Loops over time, as ONNX Scans. A plan's size doesn't grow with the window.

A cell is an ordinary function of tensors. Differentiating it once gives the body of the backward
Scan. Only what depends on the step before stays in that loop. The slopes that it multiplies by, and
the gradients of the cell's weights, are each computed for all steps at once.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from covey.graph import ops
from covey.graph.autodiff import Gradients, differentiate, gradient
from covey.graph.export import Body
from covey.graph.tensor import ELEMENTWISE, Node, Tensor, placeholder, rewrite, walk

Cell = Callable[[Sequence[Tensor], Sequence[Tensor], Sequence[Tensor]], Sequence[Tensor]]
"""From (states, this step's inputs, weights) to the next states, the first of which is the output.

It may use each weight once, as the second or third operand of a Gemm that transposes nothing.
"""


@dataclass(frozen=True, eq=False)
class _Backward:
    body: Body
    states: int
    kept: list[Tensor]
    """Tensors of the forward body that its Scan stacks. The first is the output."""
    read: list[Tensor]
    """What the backward body takes at each step: kept tensors, and slopes that follow from them."""
    emitted: dict[Tensor, int]
    """For tensors of the forward body, which of the backward Scan's stacks has their gradient."""
    products: list[Node]


def recur(
    cell: Cell,
    states: Sequence[Tensor],
    sequences: Sequence[Tensor],
    weights: Sequence[Tensor],
    reverse: bool = False,
) -> tuple[Tensor, Sequence[Tensor]]:
    """Run a cell along axis 0 of the sequences. Gives each step's output, and the last states."""
    held = _placeholders("state", [x.shape for x in states])
    steps = _placeholders("input", [x.shape[1:] for x in sequences])
    shared = _placeholders("shared", [x.shape for x in weights])
    following = cell(held, steps, shared)
    backward = _differentiate_cell(held, steps, shared, following)
    body = Body([*held, *steps], [*following, *backward.kept], shared)
    node = _scan(body, states, sequences, weights, reverse)
    node.attributes["_backward"] = backward
    return node.outputs[len(states)], node.outputs[: len(states)]


def _placeholders(name: str, shapes: Sequence[Sequence[int]]) -> list[Tensor]:
    return [placeholder(f"%{name}{index}", shape) for index, shape in enumerate(shapes)]


def _scan(
    body: Body,
    states: Sequence[Tensor],
    sequences: Sequence[Tensor],
    weights: Sequence[Tensor],
    reverse: bool,
) -> Node:
    stacks = [(sequences[0].shape[0], *y.shape) for y in body.outputs[len(states) :]]
    attributes = {
        "body": body,
        "num_scan_inputs": len(sequences),
        "scan_input_directions": [int(reverse)] * len(sequences),
        "scan_output_directions": [int(reverse)] * len(stacks),
    }
    results = [(shape, "float32") for shape in [*(x.shape for x in states), *stacks]]
    return Node("Scan", [*states, *sequences, *weights], attributes, results)


def _differentiate_cell(
    held: list[Tensor], steps: list[Tensor], shared: list[Tensor], following: Sequence[Tensor]
) -> _Backward:
    forward = set(walk(following))
    products = [n for n in walk(following) if n.op == "Gemm" and n.inputs[1] in shared]
    carried = _placeholders("carried", [y.shape for y in following])
    above = placeholder("%above", following[0].shape)
    upstream = dict(zip(following, [carried[0] + above, *carried[1:]], strict=True))
    wanted = [*steps, *(node.outputs[0] for node in products)]
    found = differentiate(upstream, [*held, *wanted])
    stacked = list(dict.fromkeys(found[len(held) :]))
    outputs = _join_slopes([*found[: len(held)], *stacked], forward)

    known = _known_ahead(outputs, forward)
    read = _crossing(outputs, known, shared)
    left = [node.inputs[0] for node in products]
    kept = [*dict.fromkeys([following[0], *_crossing(outputs, forward, shared), *left])]
    recalled = dict(zip(read, _placeholders("kept", [x.shape for x in read]), strict=True))
    outputs = rewrite(
        outputs,
        lambda node, _: [recalled.get(y, y) for y in node.outputs] if node in known else None,
    )
    emitted = {x: stacked.index(dx) for x, dx in zip(wanted, found[len(held) :], strict=True)}
    body = Body([*carried, above, *recalled.values()], outputs, shared)
    return _Backward(body, len(held), kept, read, emitted, products)


def _known_ahead(gradients: Sequence[Tensor], forward: set[Node]) -> set[Node]:
    """The forward nodes, and the elementwise arithmetic on those alone."""
    known = set(forward)
    for node in walk(gradients):
        from_known = node.op in ELEMENTWISE and all(x.node in known for x in node.inputs)
        if from_known or node.op == "Constant":
            known.add(node)
    return known


def _crossing(roots: Sequence[Tensor], inside: set[Node], shared: list[Tensor]) -> list[Tensor]:
    """The tensors of these nodes that other nodes read, and that change from step to step."""
    read = [x for n in walk(roots) if n not in inside for x in n.inputs if x.node in inside]
    return [x for x in dict.fromkeys(read) if x not in shared and x.node.op != "Constant"]


def _join_slopes(gradients: Sequence[Tensor], forward: set[Node]) -> list[Tensor]:
    """(gradient × a) × b as gradient × (a × b), so that one product leaves the loop."""
    known = _known_ahead(gradients, forward)
    uses = Counter([*gradients, *(x for node in walk(gradients) for x in node.inputs)])

    def scales(node: Node) -> bool:
        return node.op == "Mul" and node not in known and node.inputs[1].node in known

    def join(node: Node, inputs: list[Tensor]) -> Tensor | None:
        if not (scales(node) and scales(node.inputs[0].node) and uses[node.inputs[0]] == 1):
            return None
        upstream, slope = inputs[0].node.inputs
        return upstream * (slope * inputs[1])

    return rewrite(gradients, join)


def _for_all_steps(x: Tensor, stacks: dict[Tensor, Tensor]) -> Tensor:
    if x in stacks or x.node.op == "Constant":
        return stacks.get(x, x)
    inputs = (_for_all_steps(each, stacks) for each in x.node.inputs)
    return ops.elementwise(x.node.op, *inputs, **x.node.attributes)


@gradient("Scan")
def _scan_gradient(node: Node, *upstream: Tensor) -> Gradients:
    backward: _Backward = node["_backward"]
    n, shared = backward.states, node["body"].captured
    weights = dict(zip(shared, node.inputs[-len(shared) :], strict=True))
    kept = dict(zip(backward.kept, node.outputs[n:], strict=True))
    reverse = not node["scan_input_directions"][0]
    sequences = [upstream[n], *(_for_all_steps(x, kept) for x in backward.read)]
    results = _scan(backward.body, upstream[:n], sequences, [*weights.values()], reverse).outputs

    def stack_of(x: Tensor) -> Tensor:
        return results[n + backward.emitted[x]]

    def rows(x: Tensor) -> Tensor:
        return ops.reshape(x, [-1, x.shape[-1]])

    shares: dict[Tensor, Tensor | None] = {}
    for product in backward.products:
        left, *own = product.inputs
        above = rows(stack_of(product.outputs[0]))
        shares.update(zip(own, [ops.gemm(rows(kept[left]), above, transA=1), above], strict=False))
    steps = node["body"].inputs[n:]
    return [*results[:n], *map(stack_of, steps), *map(shares.get, shared)]
