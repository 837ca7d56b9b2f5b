"""Times as an operator is shown them."""

import functools
import time


def moment(seconds: float) -> str:
    return _whole_moment(round(seconds))


@functools.lru_cache(4096)  # A fleet's last contacts fall within one heartbeat.
def _whole_moment(seconds: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S+00:00", time.gmtime(seconds))
