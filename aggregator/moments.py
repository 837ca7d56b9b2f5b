"""Times as an operator is shown them."""

import datetime
import functools
import time


def moment(seconds: float) -> str:
    return _whole_moment(round(seconds))


@functools.lru_cache(4096)  # A fleet's last contacts fall within one heartbeat.
def _whole_moment(seconds: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S+00:00", time.gmtime(seconds))


def seconds_of(text: str) -> float:
    return datetime.datetime.fromisoformat(text).timestamp()


def age(text: str) -> str:
    """How long ago a `moment` was, in words."""
    seconds = max(0.0, time.time() - seconds_of(text))
    units = ("days", 86400), ("h", 3600), ("min", 60)
    return next(
        (f"{seconds / x:.0f} {name} ago" for name, x in units if seconds >= 2 * x), "just now"
    )
