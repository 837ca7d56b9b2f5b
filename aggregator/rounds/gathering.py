"""Before round 1: wait for devices, and have a model built from what they say of their data."""

import math
from collections.abc import Sequence

from aggregator.context import Compile, Context
from aggregator.devices.roster import Device
from aggregator.privacy.profiling import Profiling
from aggregator.rounds import fleet_profile
from covey.errors import CoveyError
from covey.profile import Summary

_GATHER_SECONDS = 10.0


def _is_reading(device: Device, by: float) -> bool:
    return device.windows is None and not device.reason and device.reachable(by)


class Gathering:
    def __init__(self, context: Context, resumes: bool) -> None:
        self._context = context
        self._gathered, self._last_arrival = 0, context.now
        self.compiling = False
        self.profiling = Profiling(context, resumes)

    def forget(self) -> None:
        self.compiling = False
        self.profiling.forget()
        self._context.census.forget()
        for key in self._context.records.names("summary/"):
            self._context.records.delete(key)

    def _is_ready(self, device: Device, by: float) -> bool:
        records, masked = self._context.records, self._context.job.privacy.secure_aggregation
        return device.can_work(by) and bool(
            masked or records.get_bytes(f"summary/{device.address}")
        )

    def look(self) -> tuple[str, float]:
        """What it waits for, and when to look again if no device speaks."""
        context, job = self._context, self._context.job
        ready = context.census.group(self._is_ready)
        if (count := context.heads(ready)) > self._gathered:
            self._last_arrival = context.now
        self._gathered = count
        if count < (needed := max(job.train.min_devices or 1, job.privacy.least_devices)):
            return f"{count} of {needed} devices are ready", math.inf
        # The classes and the normalisation are fixed for good, so give stragglers a moment.
        reading = context.census.group(_is_reading)
        settle = context.patience if reading else 0 if job.train.min_devices else _GATHER_SECONDS
        if context.now < self._last_arrival + settle:
            return f"{count} devices are ready; more may come", self._last_arrival + settle
        if job.privacy.on:
            return self._from_sums(ready)
        summaries = [context.records.need(f"summary/{each.address}", Summary) for each in ready]
        try:
            profile = fleet_profile.combine(summaries, job, [each.heads for each in ready])
            context.effects.append(Compile(job, profile))
        except CoveyError as error:
            most, name = max(
                (len(s.classes), d.name) for s, d in zip(summaries, ready, strict=True)
            )
            return error.one_line + f" {name} has {most:,}." * (most > 1), math.inf
        self.compiling = True
        return "", math.inf

    def _from_sums(self, ready: Sequence[Device]) -> tuple[str, float]:
        context, profiling = self._context, self.profiling
        try:
            profile = profiling.look(ready)
        except CoveyError as error:
            return error.one_line, math.inf
        if profile is None:
            return profiling.waiting, math.inf if profiling.poll else profiling.retry_at
        context.effects.append(Compile(context.job, profile))
        self.compiling = True
        return "", math.inf
