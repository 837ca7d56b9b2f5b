"""Rice codes for whole numbers, vectorised.

Numbers go in blocks, each with its own parameter k, as density differs from layer to layer. A
list is written as three runs of bits: every k, every number's low k bits, then every remaining
high part in unary. Keeping the runs apart lets numpy read each in one pass.
"""

import numpy as np
from numpy.typing import NDArray

from covey.errors import GarbageError

Integers = NDArray[np.int64]
Bits = NDArray[np.uint8]

BLOCK = 32
_CACHED_NUMBERS = 256 * BLOCK
_K_BITS = 5
_PLACES = 1 << np.arange(_K_BITS)
_MASKS = (1 << np.arange(1 << _K_BITS)) - 1


def _parameters(values: Integers) -> tuple[Integers, Integers]:
    """Each block's k, and each number's."""
    starts = np.arange(0, len(values), BLOCK)
    means = np.add.reduceat(values, starts) / BLOCK
    means[-1] *= BLOCK / (len(values) - starts[-1])
    # The best k for a geometric distribution is close to log2 of its mean, rounded down.
    blocks = np.maximum(np.frexp(means + 0.4)[1] - 1, 0, dtype=np.int64)
    return blocks, np.repeat(blocks, BLOCK)[: len(values)]


def cost(values: Integers) -> int:
    """How many bits `write` gives."""
    if not len(values):
        return 0
    blocks, widths = _parameters(values)
    return _K_BITS * len(blocks) + int(widths.sum() + (values >> widths).sum()) + len(values)


def _write_fields(values: Integers, widths: Integers) -> Bits:
    """Each number's low bits, end to end."""
    starts = np.cumsum(widths)
    total = int(starts[-1])
    starts -= widths
    # A field is added to the 32-bit word where it starts, and spills into the next.
    words = np.zeros(total // 32 + 2, "<i8")
    np.add.at(words, starts >> 5, (values & ((1 << widths) - 1)) << (starts & 31))
    words[1:] |= words[:-1] >> 32
    return np.unpackbits(words.astype("<u4").view(np.uint8), count=total, bitorder="little")


def write_number(value: int, width: int) -> Bits:
    return ((value >> np.arange(width)) & 1).astype(np.uint8)


def write(values: Integers) -> list[Bits]:
    starts = range(0, len(values), _CACHED_NUMBERS)
    slices = [_write_slice(values[at : at + _CACHED_NUMBERS]) for at in starts]
    return [bits for run in zip(*slices, strict=True) for bits in run]


def _write_slice(values: Integers) -> tuple[Bits, Bits, Bits]:
    blocks, widths = _parameters(values)
    ends = np.cumsum((values >> widths) + 1)
    unary = np.zeros(ends[-1], np.uint8)
    unary[ends - 1] = 1
    heads = ((blocks[:, None] >> np.arange(_K_BITS)) & 1).astype(np.uint8).ravel()
    return heads, _write_fields(values, widths) if blocks.any() else unary[:0], unary


def pack(runs: list[Bits]) -> bytes:
    return np.packbits(np.concatenate(runs), bitorder="little").tobytes()


class Reader:
    """Every count is checked against the bits that are left before anything is allocated.

    An update is small, so the time goes on calls to numpy, and these are as few as can be.
    """

    def __init__(self, data: bytes | memoryview) -> None:
        self._data = b"".join((data, bytes(8)))
        self._at, self._end = 0, 8 * len(data)
        self._bits = np.unpackbits(np.frombuffer(data, np.uint8), bitorder="little")
        # The 64 bits that begin at each byte hold any field that starts in that byte.
        self._words: Integers = np.ndarray(len(data) + 1, "<i8", self._data, strides=(1,))

    def _take(self, count: int) -> int:
        """Moves past that many bits, and says where they began."""
        if count > self._end - self._at:
            raise GarbageError("a payload is cut short")
        self._at += count
        return self._at - count

    def bits(self, count: int) -> Bits:
        return self._bits[self._take(count) : self._at]

    def number(self, width: int) -> int:
        byte, skip = divmod(self._take(width), 8)
        return (int.from_bytes(self._data[byte : byte + 8], "little") >> skip) & ((1 << width) - 1)

    def _fields(self, widths: Integers) -> Integers:
        starts = np.add.accumulate(widths)
        byte, skip = divmod(self._take(starts.item(-1)), 8)
        starts -= widths
        starts += skip
        fields = self._words[byte : (self._at >> 3) + 1].copy().take(starts >> 3)
        starts &= 7
        fields >>= starts
        fields &= _MASKS.take(widths)
        return fields

    def numbers(self, count: int, below: int) -> Integers:
        if count > self._end - self._at:
            raise GarbageError("a payload is cut short")
        if not count:
            return np.zeros(0, np.int64)
        blocks = self.bits(-(-count // BLOCK) * _K_BITS).reshape(-1, _K_BITS).dot(_PLACES)
        widths = blocks.repeat(BLOCK)[:count] if np.count_nonzero(blocks) else None
        low = None if widths is None else self._fields(widths)
        # `write` keeps a block's high parts under 2 on average, so the run ends within this.
        ends = self._bits[self._at : self._at + 3 * count].view(bool).nonzero()[0][:count]
        if len(ends) < count:
            raise GarbageError("a payload is cut short")
        self._at += ends.item(-1) + 1
        values = gaps(ends)
        if widths is not None and low is not None:
            values <<= widths
            values |= low
        if values.item(values.argmax()) >= below:
            raise GarbageError("a payload holds a number that is out of range")
        return values

    def positions(self, count: int, size: int) -> Integers:
        """Rising positions, which were written as the gaps between them."""
        steps = self.numbers(count, size)
        steps[1:] += 1
        positions = np.add.accumulate(steps)
        if count and positions.item(-1) >= size:
            raise GarbageError("a payload holds a position that is out of range")
        return positions

    def finish(self) -> None:
        if self._end - self._at >= 8 or self.number(self._end - self._at):
            raise GarbageError("a payload goes on past its end")


def gaps(positions: Integers) -> Integers:
    between = positions.copy()
    between[1:] -= positions[:-1]
    between[1:] -= 1
    return between
