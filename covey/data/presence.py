"""Notices that a live source has stopped reporting a channel."""

import numpy as np

from covey.data.resample import Resampler

LEAST_SILENCE = 10.0
"""Seconds. Loggers buffer and networks stall, so a shorter silence says nothing."""


class ChannelPresence:
    """When each channel of a live source was last heard, and how long a silence is too long."""

    def __init__(self, channels: tuple[str, ...]) -> None:
        self._channels = channels
        self._heard = np.full(len(channels), np.nan)
        self._limits = np.full(len(channels), LEAST_SILENCE)
        self._pauses: list[float] = []
        self._last_news, self._woke = np.nan, -np.inf
        self._expired = np.zeros(len(channels), bool)

    @property
    def usual_silence(self) -> float:
        """The longest silence of the whole source that is no sign of a fault."""
        # A logger that writes once a minute is silent in between, whatever its readings' pace.
        pause = sorted(self._pauses)[len(self._pauses) // 2] if self._pauses else 0
        return max(LEAST_SILENCE, 5 * pause)

    def hear(self, reported: np.ndarray, resampler: Resampler, timed: bool, now: float) -> None:
        """New readings arrived at `now`, for the channels marked in `reported`."""
        if now - self._last_news > self._limits.max():  # After a rest, each gets its time anew.
            self._heard[:] = self._woke = now
        self._heard = np.where(reported, now, np.nan_to_num(self._heard, nan=now))
        if now > self._last_news:
            self._pauses = [*self._pauses[-8:], now - self._last_news]
        self._last_news = now
        patience = np.array(resampler.pace.patience)
        lives = np.where(np.isinf(patience), resampler.gap, resampler.hold_limits)
        limits = np.where(np.isinf(lives) | (not timed), 0, lives)
        self._limits = np.maximum(limits, self.usual_silence)
        self._expired = np.isnan(resampler.held) & np.isfinite(patience) & ~reported

    def absent_when_last_heard(self) -> tuple[str, ...]:
        return () if np.isnan(self._last_news) else self.absent(self._last_news)

    def absent(self, now: float) -> tuple[str, ...]:
        self._heard = np.nan_to_num(self._heard, nan=now)
        gone = self._expired & (now - self._woke > self._limits) | (
            now - self._heard > self._limits
        )
        return tuple(name for name, lost in zip(self._channels, gone, strict=True) if lost)
