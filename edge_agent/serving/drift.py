"""Drift: sound readings that are unlike the ones this device trained its release on.

A window is reduced to each channel's level and spread. The device has drifted when one of these
lies outside its usual band in most recent windows. A band, and not a test of the distributions:
a machine that stays in one known state for hours has not drifted.
"""

import msgspec
import numpy as np

from covey.data import Windows
from covey.faults import Code, Fault
from covey.job.data import Data
from covey.predictor import outputs_for
from covey.profile import Profile
from edge_agent.serving.novelty import Familiar, familiar_in

_SAMPLED_WINDOWS = 1000
_TAIL = 0.025
_MARGIN = 0.25  # Of the band's width, on each side.
_LEAST_MARGIN = 0.01  # Of the fleet's spread, so that a constant channel has a band too.
_RECENT_WINDOWS, _RECENT_ROWS = 20, 256
_STARTS, _ENDS = 0.5, 0.25  # Apart, so that a borderline device does not report each crossing.


class Usual(msgspec.Struct, frozen=True):
    """The bands that a release's training windows lie in: each channel's level, then its spread."""

    release: str
    low: tuple[float, ...]
    high: tuple[float, ...]
    familiar: Familiar | None = None


def _features(windows: np.ndarray) -> np.ndarray:
    rows = windows.astype(np.float64)
    return np.concatenate([rows.mean(1), rows.std(1)], 1)


def usual_in(windows: Windows, profile: Profile, release: str) -> Usual:
    chosen = np.arange(0, len(windows), -(-len(windows) // _SAMPLED_WINDOWS))
    low, high = np.quantile(outputs_for(_features, windows, chosen), [_TAIL, 1 - _TAIL], axis=0)
    margin = _MARGIN * (high - low) + _LEAST_MARGIN * np.tile(profile.scale, 2)
    bands = tuple((low - margin).tolist()), tuple((high + margin).tolist())
    return Usual(release, *bands, familiar_in(windows, profile))


class DriftWatch:
    """Compares the latest live windows with the usual bands."""

    def __init__(self, data: Data) -> None:
        self._channels = data.channels
        # Windows that overlap are one piece of evidence.
        self._apart = max(1, data.window // data.step)
        self._size = max(_RECENT_WINDOWS, _RECENT_ROWS // data.window)
        self._seen = 0
        self.forget()

    def forget(self) -> None:
        self._recent = np.zeros((0, 2 * len(self._channels)))
        self._drifted: tuple[int, int] | None = None

    def add(self, windows: np.ndarray) -> None:
        chosen = windows[-self._seen % self._apart :: self._apart][-self._size :]
        self._seen += len(windows)
        self._recent = np.concatenate([self._recent, _features(chosen)])[-self._size :]

    def verdict(self, usual: Usual | None) -> Fault | None:
        """Names the first channel to drift for as long as it does, so the report is steady."""
        if usual is None or len(usual.low) != self._recent.shape[1]:
            return None
        sides = self._recent < usual.low, self._recent > usual.high
        shares = np.sum(sides, 1) / self._size
        if self._drifted is None or shares[self._drifted] < _ENDS:
            side, feature = divmod(int(shares.argmax()), shares.shape[1])
            self._drifted = (side, feature) if shares.max() > _STARTS else None
        if self._drifted is None:
            return None
        is_spread, channel = divmod(self._drifted[1], len(self._channels))
        how = [[Code.READS_LOWER, Code.READS_HIGHER], [Code.VARIES_LESS, Code.VARIES_MORE]]
        return Fault(how[is_spread][self._drifted[0]], (self._channels[channel],))
