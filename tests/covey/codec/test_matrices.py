import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from covey.codec.matrices import LOSSLESS, most_bytes, pack_matrix, unpack_matrix
from covey.errors import GarbageError

quick = settings(max_examples=150, deadline=None, derandomize=True)
matrices = arrays(
    np.float32,
    array_shapes(min_dims=2, max_dims=2, max_side=20),
    elements=st.floats(-(2.0**100), 2.0**100, width=32),
)


@quick
@given(matrices, st.sampled_from([3, 5, 8, LOSSLESS]))
def test_each_value_is_within_a_step_of_its_column_and_zero_stays_zero(values, bits):
    payload = pack_matrix(values, bits)
    back = unpack_matrix(payload, values.shape[1], bits, len(values))

    step = np.ptp(values.astype(float), 0) / (2**bits - 1) + 1e-6 * np.abs(values).max(0) + 1e-30
    assert (np.abs(back.astype(float) - values) <= (bits < LOSSLESS) * step).all()
    assert not back[values == 0].any()
    assert len(payload) <= most_bytes(*values.shape, bits)


def test_what_a_relu_has_silenced_costs_little():
    values = np.random.default_rng(0).normal(-1, 1, (256, 100)).clip(0).astype(np.float32)

    assert len(pack_matrix(values, 5)) < values.size * 2 / 8


@quick
@given(st.binary(max_size=80), st.sampled_from([5, LOSSLESS]))
def test_any_bytes_give_a_finite_matrix_or_are_garbage(body, bits):
    for payload in (body, b"\0\0\0\2" + body, b"\0\0\0\2" + zlib.compress(body[:20])):
        try:
            assert np.isfinite(unpack_matrix(payload, 2, bits, 4)).all()
        except GarbageError:
            continue


def test_a_bomb_is_not_unpacked():
    with pytest.raises(GarbageError, match="not the size"):
        unpack_matrix(b"\0\0\0\2" + zlib.compress(bytes(1 << 26)), 2, 5, 4)
