"""Learns from a log's readings how often each channel reports, and which pauses are routine."""

import math

import msgspec
import numpy as np

_STEPS = 128
_READINGS = 1024
PATIENCE = 5
"""A silence of more than this many usual steps is a gap."""
_SLOW_STEP = 60.0
_LONG_WEEKEND = 4.5 * 86400


class Pace(msgspec.Struct):
    """The reporting interval of each channel, and the silence that counts as a gap in it."""

    usual: list[float]
    """Each channel's median step between readings; infinite until it has had two."""
    patience: list[float]
    """The longest step that is not a gap."""
    steps: list[list[float] | None]
    """None once a channel has shown enough."""
    latest: list[float]
    counts: list[int]
    with_lead: list[int]
    """Of each channel's `counts` readings, how many shared a row with the lead's."""
    readings: int = 0
    ties: int = 0
    previous: bytes = b""

    @classmethod
    def of(cls, channels: int) -> "Pace":
        unknown = [math.inf] * channels
        steps: list[list[float] | None] = [[] for _ in unknown]
        return cls(
            unknown, list(unknown), steps, [math.nan] * channels, [0] * channels, [0] * channels
        )

    @property
    def lead(self) -> int:
        """The fastest channel; of nearly equal ones, the first."""
        if all(steps is not None and len(steps) < 2 for steps in self.steps):
            return 0
        fastest = min(self.usual)
        return next(at for at, usual in enumerate(self.usual) if usual <= 1.2 * fastest)

    @property
    def coarse(self) -> bool:
        """Whether the clock ticks more slowly than the readings come."""
        return 10 * self.ties > self.readings

    def due(self, known: np.ndarray) -> np.ndarray:
        """Which rows to keep, given the channels `known` in each: all but those that hold only
        channels with rows of their own, which are read off at the lead's rows instead."""
        self.counts = (self.counts + known.sum(0)).tolist()
        self.with_lead = (self.with_lead + known[known[:, self.lead]].sum(0)).tolist()
        in_step = 2 * np.array(self.with_lead) >= self.counts
        return known[:, in_step].any(1) | in_step.all()

    def note_complete(self, rows: int) -> None:
        self.counts = [count + rows for count in self.counts]
        self.with_lead = [count + rows for count in self.with_lead]

    def observe(self, readings: np.ndarray) -> None:
        if self.readings < _READINGS:
            self._count(readings[: _READINGS - self.readings])
        for at, steps in enumerate(self.steps):
            if steps is None:
                continue
            times = readings["time"][np.isfinite(readings["values"][:, at])]
            if not len(times):
                continue
            fresh = np.diff(times, prepend=self.latest[at])
            steps += fresh[fresh > 0][: _STEPS - len(steps)].tolist()
            self.latest[at] = float(times[-1])
            if steps:
                ranked = sorted(steps)
                self.usual[at] = ranked[(len(ranked) - 1) // 2]
                # Where readings come in bursts, the pauses between bursts are not gaps.
                pause = ranked[len(ranked) * 9 // 10 - 1] if len(ranked) >= 32 else 0
                self.patience[at] = max((PATIENCE + 0.5) * self.usual[at], 2 * pause)
            if len(steps) == _STEPS:
                self.steps[at] = None

    def _count(self, readings: np.ndarray) -> None:
        both = np.frombuffer(self.previous + readings.tobytes(), readings.dtype)
        tied = both["time"][1:] == both["time"][:-1]
        differs = (np.abs(np.diff(both["values"].astype(np.float64), axis=0)) > 0).any(1)
        self.ties += int(np.count_nonzero(tied & differs))
        self.readings += len(readings)
        self.previous = readings[-1:].tobytes()


class RoutinePauses(msgspec.Struct):
    """Lets a slow log's windows span nights and weekends, if it would otherwise have none."""

    window: int
    readings: int = 0
    """In the current recording."""
    cut_short: int = 0
    """How many recordings in a row such a pause has ended before their first window."""

    def bridge(self, first: np.ndarray, steps: np.ndarray, pace: Pace) -> np.ndarray:
        """The readings that still start a recording."""
        if pace.usual[pace.lead] < _SLOW_STEP:
            return first
        routine, began = (steps > 0) & (steps <= _LONG_WEEKEND), -self.readings
        for at in np.flatnonzero(first).tolist():
            if self.cut_short < 2:
                short = routine[at] and at - began < self.window
                self.cut_short, began = self.cut_short + 1 if short else 0, at
            first[at] = not (self.cut_short >= 2 and routine[at])
        self.readings = len(first) - began
        return first
