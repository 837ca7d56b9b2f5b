"""Finds the column that a job means, whatever its case, spacing, unit or nesting."""

import functools
import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence

from covey.errors import InputError, did_you_mean
from covey.job.data import Data
from covey.logs.units import conversion, split_unit

_UNIT = re.compile(r"\s*(?:[(\[{]|,\s).*", re.DOTALL)


@functools.lru_cache(maxsize=8192)
def fold(name: str) -> str:
    """The name's letters and digits, in lower case."""
    plain = unicodedata.normalize("NFKC", name).casefold()
    return "".join(filter(str.isalnum, plain)) or plain.strip()


def without_unit(name: str) -> str:
    """ "Temp" from "Temp (°C)", "Temp [K]" or "Temp, °F"."""
    return _UNIT.sub("", name) or name


def words(name: str) -> list[str]:
    """The name's words in lower case, split at punctuation and at camelCase."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", unicodedata.normalize("NFKC", name))
    return re.findall(r"[^\W_]+", spaced.casefold())


def _endings(name: str) -> list[str]:
    parts = name.split(".")
    return [fold(".".join(parts[at:])) for at in range(1, len(parts))]


def _same_but_for_unit(wanted: str, name: str) -> bool:
    ours, theirs = split_unit(wanted), split_unit(name)
    return bool(ours.unit and theirs.unit) and fold(ours.stem) == fold(theirs.stem)


def in_another_unit(wanted: str, name: str) -> bool:
    """Whether the names differ only in their units, and those convert."""
    units = split_unit(name).unit, split_unit(wanted).unit
    return _same_but_for_unit(wanted, name) and conversion(*units) is not None


_MATCH_RULES: tuple[Callable[[str, str], bool], ...] = (
    lambda wanted, name: wanted == name,
    lambda wanted, name: wanted.strip().casefold() == name.casefold(),
    lambda wanted, name: fold(wanted) == fold(name),
    lambda wanted, name: fold(wanted) == fold(without_unit(name)),
    lambda wanted, name: fold(without_unit(wanted)) == fold(name),
    lambda wanted, name: fold(wanted) in _endings(name),
)
"""From the strictest to the loosest."""
_UNIT_RULES = (in_another_unit, _same_but_for_unit)
"""For a name with a unit in it. The column is then converted, or refused for its unit."""


def find_column(wanted: str, names: Sequence[str], data: Data, place: str) -> str | None:
    """The one closest of `names` to `wanted` or its aliases, or None."""
    if wanted in names:
        return wanted
    aliases = data.aliases.get(wanted, ())
    spellings = (wanted, aliases) if isinstance(aliases, str) else (wanted, *aliases)
    # A column that the job names exactly is not a loose match for another channel.
    if wanted in data.channels:
        names = [name for name in names if name in spellings or name not in data.channels]
    measured = wanted in (*data.channels, data.target) and split_unit(wanted, names).unit
    for matches in (*_MATCH_RULES, *(_UNIT_RULES if measured else ())):
        for spelling in spellings:
            found = [name for name in names if matches(spelling, name)]
            if len(found) > 1:
                raise InputError(
                    f'{place} has several columns that could be "{wanted}": {listed(found)}',
                    "Write the one you mean in full, in the job or in data.aliases.",
                )
            if found:
                return found[0]
    return None


def no_column(wanted: str, names: Sequence[str], place: str, key: str) -> InputError:
    return InputError(
        f'{place} has no column "{wanted}" (data.{key})',
        f"Its columns are: {listed(names)}.{did_you_mean(wanted, names)}",
    )


def listed(names: Sequence[str]) -> str:
    """The first 30 names, for a message."""
    more = f" and {len(names) - 30} more" if len(names) > 30 else ""
    return ", ".join(excerpt(name) for name in names[:30]) + more


def excerpt(text: str, length: int = 60) -> str:
    """A log's text, made safe and short enough for a terminal."""
    shown = "".join(letter if letter.isprintable() else " " for letter in text[:length])
    return shown.strip() + ("..." if len(text) > length else "")


def distinct(names: Iterable[str]) -> list[str]:
    """The names, with a position for each blank one and a count after each repeat."""
    seen: dict[str, int] = {}
    for position, name in enumerate(names, 1):
        name = first = name or f"column{position}"
        while name in seen:
            seen[first] += 1
            name = f"{first} {seen[first]}"
        seen[name] = 1
    return list(seen)
