"""Writes the loops that compute a model's outputs, and decides what is kept in RAM meanwhile.

A tensor is not an array but a rule for one of its values, in terms of other tensors' values. Each
value is worked out in the outermost loop that fixes its position. If it would be worked out again
and again, the largest slice of its tensor that fits the `limit` is filled in first. So a bank of
random kernels, or a matrix of cosines, takes neither flash nor RAM.
"""

import contextlib
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

import numpy as np
import onnx

from covey.errors import InputError
from covey.formats.c.index import ZERO, Index, Position, depth_of, ravel
from covey.formats.trace import Trace

_SMALL_BYTES = 2048
"""A constant up to this size goes into flash, however it was built."""
_PLAIN_NAMES = {
    *("windows", "images", "known", "calendar", "neighbours", "probabilities", "values"),
    *("quantiles", "score", "nearness"),
}
"""Covey's own inputs and outputs. Any other name might mean something in C."""
_SHORTEST = np.int8, np.int16, np.int32, np.int64


class Rule(NamedTuple):
    """How an operator is written."""

    value: Callable[["Writer", onnx.NodeProto, str, Position], str]
    """A C expression for one value of the named output."""
    moves: bool = False
    """It computes nothing, or keeps its own result, so there is no gain in keeping that."""


class TooCostlyError(Exception):
    """The code would take more operations than it may."""


@dataclass
class _Block:
    """A loop's body, or the function's."""

    turns: int = 1
    lines: list[str] = field(default_factory=list)
    known: dict[object, str] = field(default_factory=dict)
    slices: list[tuple[str, dict[int, Index], str]] = field(default_factory=list)
    """A tensor, the positions that are fixed, and the array that holds the rest."""


def literal(value: np.ndarray | float) -> str:
    number = np.asarray(value).reshape(())
    if number.dtype.kind != "f":
        return str(int(number)) if number >= 0 else f"({int(number)})"
    if not np.isfinite(number):
        return "NAN" if np.isnan(number) else "INFINITY" if number > 0 else "(-INFINITY)"
    text = f"{np.float32(number)!s}f"
    return f"({text})" if text.startswith("-") else text


def c_type(dtype: np.dtype) -> str:
    return "float" if dtype.kind == "f" else "uint8_t" if dtype.kind == "b" else f"{dtype.name}_t"


class Writer:
    """`limit` is the most values that a slice may have, and `budget` the most operations."""

    def __init__(
        self, trace: Trace, rules: Mapping[str, Rule], limit: float, budget: float
    ) -> None:
        self.trace, self._rules, self._limit, self._budget = trace, rules, limit, budget
        self.operations = self.statements = 0
        self.tables: dict[tuple[str, bytes], tuple[str, np.ndarray]] = {}
        self.arrays: dict[str, int] = {}
        """Those in RAM, with how many floats each holds."""
        self._blocks, self._names = [_Block()], 0
        self._readers = cache(self._count_readers)
        self._source_bytes = cache(self._count_source_bytes)
        self._feeds: dict[str, set[str]] = defaultdict(set)
        for output, node in trace.makers.items():
            for name in node.input:
                self._feeds[name].add(output)

    @property
    def body(self) -> list[str]:
        return self._blocks[0].lines

    def shape(self, tensor: str) -> tuple[int, ...]:
        return self.trace.values[tensor].shape

    def constant(self, node: onnx.NodeProto, place: int) -> np.ndarray | None:
        """That input's value; None if it is left out."""
        if place >= len(node.input) or not node.input[place]:
            return None
        if node.input[place] not in self.trace.constants:
            raise self.refusal(node, "with settings that depend on the window")
        return self.trace.values[node.input[place]]

    def refusal(self, node: onnx.NodeProto, how: str = "") -> InputError:
        return InputError(
            f"{self.trace.name} can't be written as C: it uses {node.op_type:.60} {how}".strip(),
            "Use a model of the zoo, or export it as ONNX or int8.",
        )

    def line(self, text: str, operations: int = 1) -> None:
        self._blocks[-1].lines.append(text)
        self.statements += 1
        self.operations += operations * math.prod(each.turns for each in self._blocks)
        if self.operations > self._budget:
            raise TooCostlyError

    def variable(self, value: str, kind: str = "float", operations: int = 1) -> str:
        self.line(f"{kind} {(name := self._fresh('v'))} = {value};", operations)
        return name

    def array(self, size: int) -> str:
        self.arrays[name := self._fresh("a")] = size
        return name

    def table(self, values: np.ndarray) -> str:
        """An array in flash."""
        if values.dtype.kind == "f":
            values = values.astype(np.float32)
        else:
            values = next(x for t in _SHORTEST if np.array_equal(x := values.astype(t), values))
        key = values.dtype.str, values.tobytes()
        return self.tables.setdefault(key, (f"t{len(self.tables)}", values.ravel()))[0]

    @contextlib.contextmanager
    def loops(self, shape: Sequence[int]) -> Iterator[Position]:
        """Lines that are written meanwhile run for each position in that shape."""
        start, at, heads = len(self._blocks), [], []
        for size in shape:
            at.append(Index.of(name := self._fresh("i"), len(self._blocks), 0, size - 1))
            if size != 1:
                self._blocks.append(_Block(size))
                heads.append(f"for (int32_t {name} = 0; {name} < {size}; {name}++) {{")
        yield tuple(at)
        while len(self._blocks) > start:
            lines = "\n".join(self._blocks.pop().lines).replace("\n", "\n  ")
            self.line(f"{heads.pop()}\n  {lines}\n}}", 0)

    def fold(
        self, shape: Sequence[int], start: str, step: str, term: Callable[[Position], str]
    ) -> str:
        """A reduction. In `step`, {0} is the result so far, and {1} the next term."""
        result = self.variable(start, operations=0)
        with self.loops(shape) as at:
            self.line(f"{result} = {step.format(result, term(at))};")
        return result

    def total(self, shape: Sequence[int], term: Callable[[Position], str]) -> str:
        return self.fold(shape, "0.0f", "{0} + {1}", term)

    def once(self, key: object, depth: int, write: Callable[[], str]) -> str:
        """What `write` gives, which runs only in the loops up to that depth."""
        if key not in (known := self._blocks[depth].known):
            with self._within(depth):
                known[key] = write()
        return known[key]

    def read(self, tensor: str, at: Position) -> str:
        """A C expression for one value."""
        trace, value = self.trace, self.trace.values[tensor]
        if tensor in trace.inputs:
            return f"{argument(trace, tensor)}[{ravel(at, value.shape)}]"
        if tensor in trace.constants and value.size == 1:
            return literal(value)
        if self.is_in_flash(tensor):
            return f"{self.table(value)}[{ravel(at, value.shape)}]"
        node = trace.makers[tensor]
        if node.domain not in ("", "ai.onnx") or node.op_type not in self._rules:
            raise self.refusal(node)
        if self._rules[node.op_type].moves:
            return self._rules[node.op_type].value(self, node, tensor, at)
        if held := self._find_slice(tensor, at) or self._fill_slice(tensor, at):
            return held
        return self.once((tensor, at), depth_of(at), lambda: self._compute(tensor, at))

    def is_in_flash(self, tensor: str) -> bool:
        """A constant is, unless it is far larger than what it is built from."""
        trace = self.trace
        if tensor not in trace.constants or tensor in trace.stored:
            return tensor in trace.stored
        node, size = trace.makers[tensor], trace.values[tensor].nbytes
        small = node.op_type != "Range" and size <= max(_SMALL_BYTES, self._source_bytes(tensor))
        return small or node.op_type not in self._rules

    def _compute(self, tensor: str, at: Position) -> str:
        node = self.trace.makers[tensor]
        expression = self._rules[node.op_type].value(self, node, tensor, at)
        if re.fullmatch(r"v\d+", expression):
            return expression
        return self.variable(expression, self.type_of(tensor))

    def type_of(self, tensor: str) -> str:
        value = self.trace.values[tensor]
        narrow = value.dtype == np.int64 and tensor in self.trace.constants
        return "int32_t" if narrow and np.abs(value).max() < 2**31 else c_type(value.dtype)

    def _find_slice(self, tensor: str, at: Position) -> str | None:
        for name, fixed, array in (each for block in self._blocks for each in block.slices):
            if name == tensor and all(at[axis] == index for axis, index in fixed.items()):
                free = [axis for axis in range(len(at)) if axis not in fixed]
                place = ravel([at[x] for x in free], [self.shape(tensor)[x] for x in free])
                return f"{array}[{place}]"
        return None

    def _fill_slice(self, tensor: str, at: Position) -> str | None:
        shape, deepest = self.shape(tensor), depth_of(at)
        for depth in range(deepest if self.type_of(tensor) == "float" else 0):
            fixed = {axis: index for axis, index in enumerate(at) if index.depth <= depth}
            sizes = [1 if axis in fixed else size for axis, size in enumerate(shape)]
            reads = math.prod(each.turns for each in self._blocks[depth + 1 : deepest + 1])
            if math.prod(sizes) <= self._limit and reads * self._readers(tensor) > math.prod(sizes):
                array = self.array(math.prod(sizes))
                with self._within(depth), self.loops(sizes) as own:
                    there = tuple(fixed.get(axis, each) for axis, each in enumerate(own))
                    self.line(f"{array}[{ravel(own, sizes)}] = {self._compute(tensor, there)};", 0)
                self._blocks[depth].slices.append((tensor, fixed, array))
                return self._find_slice(tensor, at)
        return None

    def read_or(self, tensor: str, at: Position, outside: str) -> str:
        """As `read`, where the position may lie outside the tensor."""
        tests, inside = [], []
        for index, size in zip(at, self.shape(tensor), strict=True):
            test = " && ".join(
                [f"{index} >= 0"] * (index.low < 0) + [f"{index} < {size}"] * (index.high >= size)
            )
            safe = Index.of(f"({test} ? {index} : 0)", index.depth, 0, size - 1)
            inside.append(index if not test else safe if index.terms else ZERO)
            tests += [test] * bool(test)
        value = self.read(tensor, tuple(inside))
        return f"({' && '.join(tests)} ? {value} : {outside})" if tests else value

    @contextlib.contextmanager
    def _within(self, depth: int) -> Iterator[None]:
        """Lines go before the loops that are open inside that depth."""
        inner, self._blocks = self._blocks[depth + 1 :], self._blocks[: depth + 1]
        yield
        self._blocks += inner

    def _fresh(self, letter: str) -> str:
        self._names += 1
        return f"{letter}{self._names}"

    def _count_readers(self, tensor: str) -> int:
        def through(output: str) -> int:
            rule = self._rules.get(self.trace.makers[output].op_type)
            return self._readers(output) if rule and rule.moves else 1

        return sum(map(through, self._feeds[tensor])) + (tensor in self.trace.answers)

    def _count_source_bytes(self, tensor: str) -> int:
        node = self.trace.makers.get(tensor)
        if node is None or not node.input or tensor not in self.trace.constants:
            return self.trace.values[tensor].nbytes
        return max(self._source_bytes(name) for name in node.input if name)


def argument(trace: Trace, tensor: str) -> str:
    """The name in C of an input or an output."""
    if tensor in _PLAIN_NAMES:
        return tensor
    if tensor in trace.inputs:
        return f"input{trace.inputs.index(tensor)}"
    return f"output{trace.answers.index(tensor)}"
