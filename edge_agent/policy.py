"""The device owner's rules for when it may work. The aggregator can't override them."""

import contextlib
import os
import re
import shlex
import shutil
import subprocess
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from covey.errors import InputError
from covey.faults import Code, Fault

_COMMAND_SECONDS = 10


@dataclass(frozen=True)
class Policy:
    """The limits that a device's owner has set."""

    hours: tuple[int, int] | None = None
    """Minutes after local midnight: from, and until."""
    max_load: float | None = None
    max_temperature: float | None = None
    min_battery: float | None = None
    command: tuple[str, ...] = ()
    sensors: Path = Path("/sys/class")

    def objection(self) -> Fault | None:
        """Why the device may not work now. Its limits and its command's words stay in its log."""
        for code, rule in (
            (Code.HOURS, self._hours),
            (Code.LOAD, self._load),
            (Code.HEAT, self._heat),
            (Code.BATTERY, self._battery),
            (Code.ONLY_IF, self._command),
        ):
            if reason := rule():
                return Fault(code, detail=f"by its owner's policy, {reason}")
        return None

    def _hours(self) -> str:
        if self.hours is None:
            return ""
        start, end = self.hours
        clock = time.localtime()
        if (clock.tm_hour * 60 + clock.tm_min - start) % 1440 < ((end - start) % 1440 or 1440):
            return ""
        return "it works only from {:02}:{:02} to {:02}:{:02} (--hours)".format(
            *divmod(start, 60), *divmod(end, 60)
        )

    def _load(self) -> str:
        busy = self.max_load is not None and os.getloadavg()[0] > self.max_load
        return f"it waits while its load is over {self.max_load:g} (--max-load)" if busy else ""

    def temperatures(self) -> list[float]:
        return [
            value / 1000 for value in _readings(self.sensors.glob("thermal/thermal_zone*/temp"))
        ]

    def batteries(self) -> list[float]:
        return _readings(self.sensors.glob("power_supply/*/capacity"))

    def _heat(self) -> str:
        limit = self.max_temperature
        hot = limit is not None and any(each > limit for each in self.temperatures())
        return f"it waits while it is over {limit:g} °C (--max-temperature)" if hot else ""

    def _battery(self) -> str:
        limit = self.min_battery
        low = limit is not None and any(each < limit for each in self.batteries())
        return f"it waits while its battery is under {limit:g}% (--min-battery)" if low else ""

    def _command(self) -> str:
        if not self.command:
            return ""
        try:
            done = subprocess.run(
                self.command,
                capture_output=True,
                stdin=subprocess.DEVNULL,
                timeout=_COMMAND_SECONDS,
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            return f"it waits, as its --only-if command did not finish: {error}"
        said = done.stdout.decode(errors="replace").strip().partition("\n")[0][:200]
        return f"its --only-if command says no{said and ': ' + said}" if done.returncode else ""

    def check(self) -> None:
        """A rule with no sensor behind it would never hold the device back."""
        if self.command and not shutil.which(self.command[0]):
            raise InputError(
                f'--only-if: there is no program "{self.command[0]}"',
                "Check its path and that it is executable. It runs with no shell.",
            )
        for flag, limit, readings in (
            ("--max-temperature", self.max_temperature, self.temperatures),
            ("--min-battery", self.min_battery, self.batteries),
        ):
            if limit is not None and not readings():
                raise InputError(
                    f"{flag} is set, but {self.sensors} has no such sensor",
                    "Leave it out, or read your own sensor in a script for --only-if.",
                )


def _readings(paths: Iterable[Path]) -> list[float]:
    values = []
    for path in paths:
        with contextlib.suppress(OSError, ValueError):
            values.append(float(path.read_text()))
    return values


def parse_hours(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d\d?)(?::([0-5]\d))?\s*[-–]\s*(\d\d?)(?::([0-5]\d))?", text.strip())
    if match:
        start, end = (int(match[i]) * 60 + int(match[i + 1] or 0) for i in (1, 3))
        if max(start, end) <= 1440:
            return start, end
    raise InputError(f'--hours "{text}" is not a range of hours', "Write it like 22:00-06:00.")


def parse_command(text: str) -> tuple[str, ...]:
    try:
        return tuple(shlex.split(text))
    except ValueError as error:
        raise InputError(f"--only-if can't be read: {error}", "Check its quotes.") from None


def from_flags(
    hours: str | None,
    max_load: float | None,
    max_temperature: float | None,
    min_battery: float | None,
    only_if: str | None,
) -> Policy:
    span, command = parse_hours(hours) if hours else None, parse_command(only_if or "")
    policy = Policy(span, max_load, max_temperature, min_battery, command)
    policy.check()
    return policy
