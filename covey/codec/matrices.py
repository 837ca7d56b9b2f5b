"""A matrix of activations or gradients: each column is quantised to its own range, and deflated.

The payload is the count of rows, and then either plain float32, or deflate's stream of each
column's step and lowest level, and a byte for each value, column by column. Zero is always a level,
so what a ReLU has silenced stays silent, and costs next to nothing.
"""

import zlib

import numpy as np

from covey.errors import GarbageError

LOSSLESS = 32
_FINEST = 2.0**-22
"""Of a column's largest value, so that its levels are whole numbers in float32."""


def _plain_bytes(rows: int, columns: int, bits: int) -> int:
    return 4 * rows * columns if bits == LOSSLESS else (8 + rows) * columns


def most_bytes(rows: int, columns: int, bits: int) -> int:
    size = _plain_bytes(rows, columns, bits)
    return 64 + size + size // 100


def pack_matrix(values: np.ndarray, bits: int) -> bytes:
    """The values must be finite."""
    head = len(values).to_bytes(4)
    if bits == LOSSLESS:
        return head + values.astype("<f4", copy=False).tobytes()
    low, high, top = values.min(0), values.max(0), 2**bits - 1
    least = np.maximum(np.maximum(high, -low) * _FINEST, 1e-30)
    step = np.maximum(high / top - low / top, least).astype("<f4")
    lowest = np.rint(low / step)
    levels = values / step
    np.rint(levels, out=levels)
    levels -= lowest
    body = levels.clip(0, top, out=levels).astype(np.uint8).T.tobytes()
    packer = zlib.compressobj(strategy=zlib.Z_RLE)
    return (
        head
        + packer.compress(step.tobytes() + lowest.astype("<f4").tobytes())
        + (packer.flush(zlib.Z_BLOCK) + packer.compress(body) + packer.flush())
    )


def unpack_matrix(payload: bytes, columns: int, bits: int, most_rows: int) -> np.ndarray:
    """Raises `GarbageError` unless it is a finite matrix of that size."""
    rows, body = int.from_bytes(payload[:4]), payload[4:]
    size = _plain_bytes(rows, columns, bits)
    if not 0 < rows <= most_rows:
        raise GarbageError("a matrix has too many rows, or none")
    try:
        body = body if bits == LOSSLESS else zlib.decompressobj().decompress(body, size + 1)
    except zlib.error:
        raise GarbageError("a matrix does not unpack") from None
    if len(body) != size:
        raise GarbageError("a matrix is not the size of the cut")
    if bits == LOSSLESS:
        values = np.frombuffer(body, "<f4").reshape(rows, columns)
    else:
        step, lowest = np.frombuffer(body, "<f4", 2 * columns).reshape(2, columns)
        levels = np.frombuffer(body, np.uint8, offset=8 * columns).reshape(columns, rows)
        values = levels.T.astype(np.float32, order="C")
        with np.errstate(over="ignore", invalid="ignore"):
            values += lowest
            values *= step
    if not np.isfinite(values).all():
        raise GarbageError("a matrix holds numbers that are not finite")
    return values
