"""The codec for updates and broadcast steps. Decoding gives the same bits on any CPU."""

from covey.codec.vectors import (
    LARGEST_CHANGE,
    Codec,
    Vector,
    apply_steps,
    from_bytes,
    to_bytes,
    weights_id,
)

__all__ = [
    "LARGEST_CHANGE",
    "Codec",
    "Vector",
    "apply_steps",
    "from_bytes",
    "to_bytes",
    "weights_id",
]
