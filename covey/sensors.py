"""The signs of a broken sensor: readings that never change, or that no device in the fleet has."""

from collections.abc import Sequence

import numpy as np

from covey.data import Windows
from covey.faults import Code, Fault
from covey.job.data import Data
from covey.predictor import in_batches
from covey.profile import Profile

_RANGE = 20  # In the fleet's standard deviations.
_ABSURD = 1e6  # The same. Even one such reading leaves a model's answer without meaning.
_LEAST_STUCK_ROWS = 100
_STUCK_FACTOR = 10
_RECENT_ROWS = 64
_SURVEYED_ROWS = 1 << 16
_SAMPLED_VALUES = 1 << 16


class Stillness:
    """Counts how many rows each channel has gone without a change."""

    def __init__(self, channels: int) -> None:
        self.current = np.zeros(channels, np.int64)
        self.longest = np.zeros(channels, np.int64)
        self._last = np.full((1, channels), np.nan, np.float32)

    def add(self, rows: np.ndarray) -> None:
        changed = np.ascontiguousarray((rows != np.concatenate([self._last, rows[:-1]])).T)
        numbers = np.arange(len(rows))
        began = np.maximum.accumulate(np.where(changed, numbers, -self.current[:, None]), 1)
        runs = numbers + 1 - began
        self.current, self._last = runs[:, -1], rows[-1:].copy()
        self.longest = np.maximum(self.longest, runs.max(1))


def stillest(windows: Windows, data: Data) -> tuple[int, ...]:
    """Each channel's longest run of equal readings in the newest logs; 0 if it never changed."""
    apart = max(1, data.window // data.step)
    fresh = min(apart * data.step, data.window)
    chosen = np.arange(0, len(windows), apart)[-max(1, _SURVEYED_ROWS // fresh) :]
    stillness = Stillness(len(data.channels))
    for _, batch in in_batches(windows, chosen):
        stillness.add(batch[:, -fresh:].reshape(-1, batch.shape[2]))
    return tuple(np.where(stillness.longest < len(chosen) * fresh, stillness.longest, 0).tolist())


def out_of_range(rows: np.ndarray, channels: Sequence[str], profile: Profile) -> Fault | None:
    """Most of the rows must be: a spike is an event, and not a broken sensor."""
    mean, reach = np.array(profile.mean), _RANGE * np.array(profile.scale)
    columns = np.ascontiguousarray(rows.T)  # numpy is many times faster along a long row.
    outside = (columns < (mean - reach)[:, None]) | (columns > (mean + reach)[:, None])
    for index in np.flatnonzero(2 * np.count_nonzero(outside, 1) > len(rows)).tolist():
        low, high = mean[index] - reach[index], mean[index] + reach[index]
        detail = (
            f'its sensor "{channels[index]}" is out of range: it reads outside {low:.4g} to '
            f"{high:.4g}. Check the sensor and its unit, or list its error code in data.missing."
        )
        return Fault(Code.OUT_OF_RANGE, (channels[index],), detail=detail)
    return None


def all_in_range(rows: np.ndarray, profile: Profile) -> bool:
    width = rows.shape[-1]
    apart = np.abs(rows - profile.mean[:width])
    return bool((apart <= _RANGE * np.array(profile.scale[:width])).all())


def tamed(
    windows: np.ndarray, channels: Sequence[str], profile: Profile
) -> tuple[np.ndarray, dict[int, Fault]]:
    """The windows with absurd readings cut to a size that can't overflow, and which had any."""
    mean, reach = np.array(profile.mean), _ABSURD * np.array(profile.scale)
    readings, low, high = windows[:, :, : len(channels)], mean - reach, mean + reach
    if low.max() <= readings.min() and readings.max() <= high.min():  # Far faster than by channel.
        return windows, {}
    absurd = (readings.min(1) < low) | (readings.max(1) > high)
    windows = np.concatenate([readings.clip(low, high), windows[:, :, len(channels) :]], 2)
    return windows.astype(np.float32), {
        at: Fault(Code.OUT_OF_RANGE, (channels[absurd[at].argmax()],))
        for at in np.flatnonzero(absurd.any(1)).tolist()
    }


def logs_out_of_range(windows: Windows, data: Data, profile: Profile) -> Fault | None:
    count = max(1, _SAMPLED_VALUES // (data.window * len(data.channels)))
    sample = windows.take(np.arange(0, len(windows), -(-len(windows) // count)))
    return out_of_range(sample.reshape(-1, len(data.channels)), data.channels, profile)


class SensorWatch:
    """Follows one stream of live windows."""

    def __init__(self, data: Data, *, has_range: bool = True) -> None:
        self._data, self._has_range = data, has_range
        self._stillness = Stillness(len(data.channels))
        self._recent = np.zeros((0, len(data.channels)), np.float32)

    def add(self, windows: np.ndarray) -> None:
        rows = windows[:, -self._data.step :].reshape(-1, windows.shape[2])
        self._stillness.add(rows)
        self._recent = np.concatenate([self._recent, rows[-_RECENT_ROWS:]])[-_RECENT_ROWS:]

    def fault(self, profile: Profile, absent: Sequence[str] = ()) -> Fault | None:
        channels = self._data.channels
        if absent:
            return Fault(Code.ABSENT, tuple(absent[:1]))
        judged = self._has_range and len(self._recent) == _RECENT_ROWS
        if judged and (reason := out_of_range(self._recent, channels, profile)):
            return reason
        for name, rows, usual in zip(
            channels, self._stillness.current, profile.stillest, strict=False
        ):
            # A channel that is often still in the fleet's logs, such as a set point, may be so.
            limit = max(_STUCK_FACTOR * usual, _LEAST_STUCK_ROWS)
            if usual and rows >= limit:
                return Fault(Code.STUCK, (name,))
        return None


def outline(profile: Profile, windows: np.ndarray) -> np.ndarray:
    """Each channel's level, spread and roughness: enough to tell unlike windows apart."""
    x = np.arcsinh((windows.astype(np.float64) - profile.mean) / profile.scale)
    steps = np.diff(x, axis=1, prepend=x[:, :1])
    return np.concatenate([x.mean(1), x.std(1), np.sqrt((steps**2).mean(1))], 1)
