"""Positions in a tensor, as sums of loop variables. Known bounds let most divisions fall away."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple


class IndexTerm(NamedTuple):
    """An integer expression in C, with its bounds."""

    text: str
    depth: int
    """Of the innermost loop that changes it."""
    low: int
    high: int


@dataclass(frozen=True)
class Index:
    """`offset`, plus each term times its factor."""

    terms: tuple[tuple[IndexTerm, int], ...] = ()
    offset: int = 0

    @classmethod
    def of(cls, text: str, depth: int, low: int, high: int) -> "Index":
        return cls((), low) if low == high else cls(((IndexTerm(text, depth, low, high), 1),))

    @property
    def depth(self) -> int:
        return max((term.depth for term, _ in self.terms), default=0)

    @property
    def low(self) -> int:
        return self.offset + sum(min(x.low * k, x.high * k) for x, k in self.terms)

    @property
    def high(self) -> int:
        return self.offset + sum(max(x.low * k, x.high * k) for x, k in self.terms)

    def __add__(self, other: "Index | int") -> "Index":
        other = Index((), other) if isinstance(other, int) else other
        factors = dict(self.terms)
        for term, factor in other.terms:
            factors[term] = factors.get(term, 0) + factor
        return Index(tuple(sorted(x for x in factors.items() if x[1])), self.offset + other.offset)

    def __mul__(self, factor: int) -> "Index":
        return Index(tuple((x, k * factor) for x, k in self.terms if factor), self.offset * factor)

    def __divmod__(self, size: int) -> tuple["Index", "Index"]:
        """It must never be negative."""
        whole = Index(tuple((x, k // size) for x, k in self.terms if not k % size))
        rest = Index(tuple((x, k) for x, k in self.terms if k % size), self.offset)
        carry = rest.low // size
        whole, rest = whole + carry, rest + -carry * size
        if rest.high < size:
            return whole, rest
        quotient = Index.of(f"(({rest}) / {size})", rest.depth, 0, rest.high // size)
        return whole + quotient, Index.of(f"(({rest}) % {size})", rest.depth, 0, size - 1)

    def __str__(self) -> str:
        parts = [x.text if k == 1 else f"{k} * {x.text}" for x, k in self.terms]
        return " + ".join(parts + [str(self.offset)] * bool(self.offset or not parts))


Position = tuple[Index, ...]
ZERO = Index()


def depth_of(at: Sequence[Index]) -> int:
    return max((each.depth for each in at), default=0)


def ravel(at: Sequence[Index], shape: Sequence[int]) -> Index:
    return sum((each * math.prod(shape[axis + 1 :]) for axis, each in enumerate(at)), ZERO)


def unravel(flat: Index, shape: Sequence[int]) -> Position:
    at: list[Index] = []
    for size in reversed(shape[1:]):
        flat, place = divmod(flat, size)
        at.append(place)
    return (flat if shape[0] > 1 else ZERO, *reversed(at)) if shape else ()


def broadcast(at: Sequence[Index], shape: Sequence[int]) -> Position:
    """Where a tensor of that shape is read, for a position in a larger one."""
    own = at[len(at) - len(shape) :]
    return tuple(each if size > 1 else ZERO for each, size in zip(own, shape, strict=True))


def replaced(at: Sequence[Index], axis: int, index: Index) -> Position:
    return tuple(index if each == axis % len(at) else old for each, old in enumerate(at))
