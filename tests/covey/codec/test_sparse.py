"""Payloads that no encoder wrote are refused, and cost little memory on the way."""

import contextlib
import struct
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from covey.codec import Codec, rice
from covey.codec.kernels import Kernels
from covey.errors import GarbageError

SIZE = 1000
CODEC = Codec(SIZE, np.arange(990, SIZE), (Kernels(0, 900, 9),))
SOUND = CODEC.encode(np.random.default_rng(0).laplace(size=SIZE).astype(np.float32), 120)


def forged(size, gaps, count=None, levels=(), unit=1.0):
    """A payload whose first values have these levels. `count` is how many it claims to hold."""
    gaps, levels = np.array(gaps, np.int64), np.array(levels, np.int64)
    runs = [
        rice.write_number(len(gaps) if count is None else count, size.bit_length()),
        rice.write_number(len(levels), size.bit_length()),
        *rice.write(gaps),
        np.zeros(len(gaps), np.uint8),
        *rice.write(np.zeros_like(levels)),
        *rice.write(levels - 1),
    ]
    return struct.pack("<fB", unit, 96) + rice.pack(runs)


def test_the_format_is_as_documented():
    decoded = Codec(8).decode(forged(8, [1, 0, 4], levels=[2], unit=0.25))

    assert decoded.tolist() == [0, (96 + 2 * 64) / 4, 24, 0, 0, 0, 0, 24]


def test_a_payload_cut_anywhere_is_refused():
    payload = Codec(SIZE).encode(CODEC.decode(SOUND), 120)

    for length in range(1, len(payload)):
        with pytest.raises(GarbageError, match="cut short"):
            Codec(SIZE).decode(payload[:length])


HUGE = 100_000_000
REFUSED = {
    "a count that the bytes can't hold": (forged(HUGE, [0], count=HUGE), "cut short"),
    "a count beyond the model": (forged(HUGE, [0], count=HUGE + 1), "more values"),
    "more levels than values": (forged(HUGE, [0], levels=[1, 1]), "more values"),
    "a gap beyond the model": (forged(HUGE, [HUGE]), "out of range"),
    "gaps that add up beyond it": (forged(HUGE, [HUGE // 2] * 2), "out of range"),
    "a level out of range": (forged(HUGE, [0], levels=[1 << 21]), "out of range"),
    "a unit that overflows": (forged(HUGE, [0], unit=1e38), "scale"),
    "a subnormal unit": (forged(HUGE, [0], unit=1e-40), "scale"),
    "a negative unit": (forged(HUGE, [0], unit=-1.0), "scale"),
    "a unit that is no number": (forged(HUGE, [0], unit=np.nan), "scale"),
    "bytes after the end": (forged(HUGE, [0]) + bytes(1), "past its end"),
    "a run with no end": (forged(HUGE, [], count=1000) + bytes(20_000), "cut short"),
}


@pytest.mark.parametrize(("payload", "why"), REFUSED.values(), ids=REFUSED)
def test_a_forged_payload_is_refused_before_memory_is_allocated(payload, why):
    codec = Codec(HUGE)
    tracemalloc.start()
    try:
        with pytest.raises(GarbageError, match=why):
            codec.decode(payload)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()

    assert peak < 200_000


@pytest.mark.parametrize(
    ("payload", "why"),
    [
        (bytes(4 * SIZE + 1), "larger than the model"),
        (np.full(SIZE, np.inf, "<f4").tobytes(), "not finite"),
        (b"\xff" * 4 + SOUND[4:], "cut short"),
    ],
    ids=["oversized", "infinite", "statistics beyond the end"],
)
def test_other_unsound_payloads_are_refused(payload, why):
    with pytest.raises(GarbageError, match=why):
        CODEC.decode(payload)


@settings(max_examples=400, deadline=None, derandomize=True, database=None)
@given(st.integers(0, len(SOUND)), st.binary(min_size=1, max_size=8))
def test_a_damaged_payload_is_refused_or_decodes_to_finite_numbers(at, damage):
    with contextlib.suppress(GarbageError):
        decoded = CODEC.decode(SOUND[:at] + damage + SOUND[at + len(damage) :])

        assert decoded.shape == (SIZE,) and np.isfinite(decoded).all()
