"""The names that people give to a time column, and to its parts."""

import re

from covey.logs.frame import Frame
from covey.logs.names import fold, without_unit, words

_TIME_NAMES = (
    "time timestamp datetime date ts epoch unix unixtime utc elapsed uptime millis micros nanos "
    "stamp created zeit uhrzeit datum zeitstempel fecha hora heure temps tempo tijd"
)
_TIME_WORDS = frozenset(_TIME_NAMES.split())
PART_WORDS = {
    "year": "year yr yyyy yy jahr",
    "month": "month mon mo mm monat",
    "day": "day dd dy tag",
    "yday": "doy dayofyear yday jday julianday",
    "hour": "hour hr hh stunde",
    "minute": "minute min mn mi mm mm2",
    "second": "second sec secs seconds ss",
    "ms": "millisecond milliseconds ms msec",
    "us": "usec microsecond microseconds",
    "ns": "nsec nsecs nanosec nanoseconds",
}


def is_time_name(name: str) -> bool:
    parts = words(name.rpartition(".")[2] if re.search(r"\w\.[^\W\d]", name) else name)
    bare = fold(without_unit(name))
    short = bare in ("t", "ms", "sec", "secs", "seconds") and "/" not in name
    return short or bool(_TIME_WORDS.intersection(parts))


def named_parts(sample: Frame, names: list[str], roles: tuple[str, ...]) -> dict[str, str]:
    """For each role, such as "hour", the numeric column that is named for it, if there is one."""
    found: dict[str, str] = {}
    for role in roles:
        spellings = PART_WORDS[role].split()
        for name in names:
            known = fold(name.rpartition(".")[2]) in spellings and "/" not in name
            if known and name not in found.values() and sample.is_numeric(name):
                found[role] = name
                break
    return found
