"""Convolution of a short sequence by minimal filtering (Winograd 1980; Lavin and Gray 2016).

A tile of 4 outputs from 5 taps takes 8 products in place of 20. The rows and the taps are each
mapped to the values of a polynomial at 8 points, multiplied there, and mapped back. With time as
the first axis, each of those maps is one matrix product, and the first pads and gathers too.
"""

import functools
import math

import numpy as np

from covey.graph import ops
from covey.graph.convolution import Axis
from covey.graph.tensor import Tensor, constant

_TILE = 4
_POINTS = (0, 1), (1, 0), (1, 1), (-1, 1), (2, 1), (-2, 1), (1, 2), (-1, 2)
"""Fractions, with infinity as 1/0. Further points would magnify float32's rounding."""
_TAPS = 4, 5
"""More would need more points, and fewer save too little to pay for putting time first."""
_LONGEST = 64
"""The map of the rows is dense, so its bytes in a plan grow with the square of their number."""


def saves_work(axis: Axis, length: int, inputs: int, outputs: int) -> bool:
    """Whether a step takes clearly fewer multiplications this way, forward and back."""
    if axis.taps not in _TAPS or axis.stride > 1 or axis.dilation > 1 or length > _LONGEST:
        return False
    blocks, tiles = _tiling(axis.positions(length))
    products = blocks * tiles * (_TILE + axis.taps - 1)
    work = products * (2 * length * inputs + 3 * inputs * outputs + 2 * outputs * tiles * _TILE)
    plain = 3 * axis.positions(length) * axis.taps * inputs * outputs
    return work < 0.85 * plain


def convolve_short(x: Tensor, kernel: Tensor, bias: Tensor | None, axis: Axis) -> Tensor:
    """As `convolve`, along one axis, in one group and with a stride of 1."""
    (batch, length, inputs), outputs = x.shape, kernel.shape[0]
    of_rows, of_taps, back = _maps(axis, length)
    blocks, points = of_rows.shape[0] // back.shape[1], of_taps.shape[0]
    stack = [blocks] if blocks > 1 else []
    rows = ops.gemm(of_rows, ops.reshape(ops.move_axis(x, 1, 0), [length, -1]))
    taps = ops.gemm(of_taps, ops.reshape(ops.move_axis(kernel, 1, 0), [axis.taps, -1]))
    matrices = ops.move_axis(ops.reshape(taps, [points, outputs, inputs]), 1, 2)
    products = ops.reshape(rows, [*stack, points, -1, inputs]) @ matrices
    y = back @ ops.reshape(products, [*stack, back.shape[1], -1])
    y = ops.take(ops.reshape(y, [-1, batch * outputs]), 0, 0, axis.positions(length))
    if bias is not None:
        y += ops.reshape(ops.expand(bias, [batch, outputs]), [-1])
    return ops.move_axis(ops.reshape(y, [-1, batch, outputs]), 0, 1)


def _tiling(positions: int) -> tuple[int, int]:
    """The blocks, and the tiles in each. One small matrix maps every block back."""
    tiles = math.ceil(positions / _TILE)
    each = next((n for n in range(4, tiles) if tiles % n == 0), tiles)
    return tiles // each, each


def _maps(axis: Axis, length: int) -> tuple[Tensor, Tensor, Tensor]:
    """[blocks × points × tiles, rows], [points, taps] and [a block's outputs, points × tiles]."""
    blocks, tiles = _tiling(axis.positions(length))
    points = _POINTS[: _TILE + axis.taps - 1]
    starts = np.arange(blocks * tiles).reshape(blocks, tiles) * _TILE - axis.before
    read = np.equal.outer(np.add.outer(starts, range(len(points))), range(length))
    of_rows, of_taps, back = [], [], []
    for point in points:
        # Lagrange's polynomial for this point, unscaled, so that its terms are small integers.
        factors = ([-a, b] for a, b in points if (a, b) != point)
        terms = functools.reduce(np.convolve, factors, np.ones(1))
        of_rows.append(terms @ read)
        of_taps.append(_powers(point, axis.taps) / (terms @ _powers(point, len(points))))
        back.append(np.kron(np.eye(tiles), _powers(point, _TILE)))
    rows = np.stack(of_rows, 1).reshape(-1, length)
    return _integers(rows), constant(of_taps), _integers(np.vstack(back).T)


def _powers(point: tuple[int, int], count: int) -> np.ndarray:
    """1, x, x²… at a fraction, times the denominator of the last."""
    return point[0] ** np.arange(count) * point[1] ** np.arange(count)[::-1]


def _integers(values: np.ndarray) -> Tensor:
    return ops.cast(constant(values, np.int8))
