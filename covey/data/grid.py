"""Resamples readings to one row every `data.period` seconds."""

from collections.abc import Iterator

import msgspec
import numpy as np

from covey.data.rows import join, latest
from covey.errors import InputError

_MAX_REPEATS = 100_000
_BATCH_BYTES = 1 << 20


class Grid(msgspec.Struct):
    period: float
    origin: float = 0.0
    """The first time of the current recording."""
    open_row: bytes = b""
    """The period that may yet get more readings, with its `sums` and `counts` so far."""
    sums: list[float] = []
    counts: list[float] = []
    last_row: bytes = b""

    def average(self, readings: np.ndarray, step: float, final: bool) -> np.ndarray:
        """The mean reading in each period that has any. `step` is the readings' usual spacing."""
        reopened = bool(self.open_row)
        readings = join(np.frombuffer(self.open_row, readings.dtype), readings)
        if not len(readings):
            return readings
        times, began = readings["time"], latest(readings["first"])
        origins = np.where(began < 0, self.origin, times[began])
        # A period opens half a step early, so jitter does not push a reading into the one before.
        slots = np.floor((times - origins + min(step, self.period) / 2) / self.period)
        starts = np.flatnonzero(np.r_[True, (np.diff(slots) != 0) | readings["first"][1:]])
        lasts = np.r_[starts[1:], len(readings)] - 1
        known = np.isfinite(readings["values"])
        sums = np.add.reduceat(np.where(known, readings["values"], 0), starts, dtype=np.float64)
        counts = np.add.reduceat(known, starts, dtype=np.float64)
        if reopened:
            sums[0] += self.sums
            counts[0] += self.counts
        rows = readings.take(starts)
        labelled = latest(np.isfinite(readings["target"]))[lasts]
        rows["target"] = np.where(labelled >= starts, readings["target"][labelled], np.nan)
        rows["row"] = readings["row"][lasts]
        rows["values"] = np.nan
        self.origin = float(origins[-1])
        self.open_row = b"" if final else rows[-1:].tobytes()
        self.sums, self.counts = sums[-1].tolist(), counts[-1].tolist()
        rows["values"] = np.where(counts > 0, sums / np.maximum(counts, 1), np.nan)
        rows["time"] = (origins + slots * self.period)[starts]
        return rows if final else rows[:-1]

    def fill(self, rows: np.ndarray, place: str) -> Iterator[np.ndarray]:
        """The rows, each repeated through the empty periods after it."""
        sent = int(bool(self.last_row))
        rows = join(np.frombuffer(self.last_row, rows.dtype), rows)
        self.last_row = rows[-1:].tobytes()
        periods = np.where(rows["first"][1:], 1, np.rint(np.diff(rows["time"]) / self.period))
        if not (periods <= _MAX_REPEATS).all():
            raise InputError(
                f"{place} has readings more than {_MAX_REPEATS:,} periods apart",
                f"data.period ({self.period:g}) is in seconds. Raise it, or lower data.gap.",
            )
        starts = np.r_[0, np.cumsum(np.maximum(periods, 1).astype(np.int64))]
        size = 1 + _BATCH_BYTES // rows.itemsize
        for at in range(sent, starts[-1] + 1, size):
            wanted = np.arange(at, min(at + size, starts[-1] + 1))
            source = np.searchsorted(starts, wanted, side="right") - 1
            batch, later = rows.take(source), wanted - starts[source]
            batch["time"] += later * self.period
            batch["first"] &= later == 0
            yield batch
