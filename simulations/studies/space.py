"""The settings that a sweep tries: a whole grid, or random draws from it."""

import itertools
import math
import random
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from covey.errors import InputError
from covey.job.toml_file import read_value

MAX_CANDIDATES = 10_000
_NUMBER = r"\s*([-+]?\d*\.?\d+(?:[eE][-+]?\d+)?)\s*"
_EXAMPLE = "Write section.key=a,b,c, or with --random, a range such as optimiser.rate=0.001..0.1."

Candidate = dict[str, Any]


@dataclass(frozen=True)
class Range:
    """The ends of a range of numbers to draw from."""

    low: float
    high: float

    def draw(self, chance: random.Random) -> float:
        """Evenly over the logarithm if it spans a factor of ten. Whole ends give whole numbers."""
        low, high = self.low, self.high
        whole = isinstance(low, int) and isinstance(high, int)
        if 0 < 10 * low <= high * (1 + 1e-9):
            value = math.exp(chance.uniform(math.log(low), math.log(high)))
        else:
            value = chance.randint(int(low), int(high)) if whole else chance.uniform(low, high)
        return min(max(round(value) if whole else float(f"{value:.3g}"), low), high)


Space = dict[str, list[Any] | Range]


def parse_words(words: Iterable[str]) -> dict[str, str]:
    given: dict[str, str] = {}
    for word in words:
        key, _, text = (part.strip() for part in word.partition("="))
        if not key or not text:
            raise InputError(f"--try {word} has no values", _EXAMPLE)
        if key in given:
            raise InputError(f"--try names {key} twice", "List all its values in one --try.")
        given[key] = text
    return given


def parse_space(given: Mapping[str, str | Iterable[Any]]) -> Space:
    if not given:
        raise InputError("there is nothing to try", "Add --try optimiser.rate=0.01,0.05,0.1.")
    if key := next((key for key in given if key.startswith("scenario.")), None):
        raise InputError(
            f"--try {key} is a condition of the fleet, and a sweep chooses only a job's settings",
            f"Run a sweep, or `covey simulate`, for each value: --set {key}=VALUE.",
        )
    return {key: _choices(key, values) for key, values in given.items()}


def _choices(key: str, given: str | Iterable[Any]) -> list[Any] | Range:
    if isinstance(given, str) and (ends := re.fullmatch(rf"{_NUMBER}\.\.{_NUMBER}", given)):
        low, high = (int(x) if x.lstrip("+-").isdigit() else float(x) for x in ends.groups())
        if not -1e18 < low < high < 1e18:
            raise InputError(
                f"the range {key}={given} is empty or endless", "Put its low end first."
            )
        return Range(low, high)
    if isinstance(given, str):
        values = read_value(f"[{given}]")
        if not isinstance(values, list):  # The shell has eaten the quotes around text.
            values = [read_value(each.strip()) for each in given.split(",") if each.strip()]
    else:
        values = list(itertools.islice(given, MAX_CANDIDATES + 1)) if _many(given) else [given]
    if not values:
        raise InputError(f"{key} has no values to try", _EXAMPLE)
    return list({repr(each): each for each in values}.values())


def _many(given: object) -> bool:
    return isinstance(given, Iterable) and not isinstance(given, Mapping)


def candidates(space: Space, draws: int | None, seed: int) -> list[Candidate]:
    """The whole grid, or draws from it. More draws begin alike, so a sweep can be extended."""
    lists = [each for each in space.values() if isinstance(each, list)]
    if draws is None and len(lists) < len(space):
        raise InputError("a grid can't hold a range", "Add --random N, or list the values.")
    count = math.prod(map(len, lists)) if draws is None else draws
    if not 1 <= count <= MAX_CANDIDATES:
        raise InputError(
            f"the sweep has {count:,} candidates",
            f"Keep it from 1 to {MAX_CANDIDATES:,}; --random N draws N from a large grid.",
        )
    if draws is None:
        return [dict(zip(space, values, strict=True)) for values in itertools.product(*lists)]
    chance, drawn = random.Random(f"{seed} sweep"), dict[str, Candidate]()
    for _ in range(20 * draws):  # A small space runs out of new candidates.
        if len(drawn) < draws:
            candidate = {key: _drawn(choices, chance) for key, choices in space.items()}
            drawn[repr(candidate)] = candidate
    return list(drawn.values())


def _drawn(choices: Sequence[Any] | Range, chance: random.Random) -> Any:
    return choices.draw(chance) if isinstance(choices, Range) else chance.choice(choices)
