"""How the console knows that the aggregator's loop turns: a few bytes in a file that they share."""

import os
import struct
import time

import msgspec

_LAYOUT = struct.Struct("d?")
_STALLED_SECONDS = 60.0


class AggregatorHealth(msgspec.Struct):
    """What the health check answers."""

    alive: bool
    """The loop has turned in the last minute."""
    connected: bool
    """To the broker."""


def write_pulse(descriptor: int, *, connected: bool) -> None:
    os.pwrite(descriptor, _LAYOUT.pack(time.clock_gettime(time.CLOCK_MONOTONIC), connected), 0)


def read_pulse(descriptor: int) -> AggregatorHealth:
    when, connected = _LAYOUT.unpack(os.pread(descriptor, _LAYOUT.size, 0))
    alive = time.clock_gettime(time.CLOCK_MONOTONIC) - when < _STALLED_SECONDS
    return AggregatorHealth(alive, alive and connected)
