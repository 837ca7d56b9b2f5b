"""Doubling delays with jitter, so that a fleet does not call back all at once."""

import random


def backoff(failures: float, first: float, longest: float, chance: random.Random) -> float:
    return min(longest, first * 2.0 ** min(failures, 30)) * chance.uniform(0.5, 1)
