"""Seeded choices of devices, which depend on neither their keys nor their order of arrival."""

import operator
import random
from collections.abc import Iterable, Mapping, Sequence
from typing import Protocol, TypeVar


class Enrolled(Protocol):
    """Who a device is."""

    @property
    def address(self) -> str: ...

    @property
    def name(self) -> str: ...

    @property
    def key(self) -> bytes: ...

    @property
    def tags(self) -> Mapping[str, str]: ...


class Member(Enrolled, Protocol):
    """A device, as a stage sees it."""

    @property
    def device_count(self) -> int:
        """More than one if it is a gateway."""

    @property
    def rounds_merged(self) -> int: ...

    @property
    def agreement(self) -> tuple[float, float]:
        """What the consensus rule remembers of it."""


_by_name = operator.attrgetter("name")


def draw(among: range, count: int, seed: int, purpose: str) -> list[int]:
    return random.Random(f"{seed} {purpose}").sample(among, min(count, len(among)))


def sample(members: Sequence[Member], count: int, seed: int, purpose: str) -> list[str]:
    """Their addresses, in the order of their names. `members` must be in a fixed order."""
    chosen = (members[at] for at in draw(range(len(members)), count, seed, purpose))
    return [each.address for each in by_name(chosen)]


M = TypeVar("M", bound=Member)


def by_name(members: Iterable[M]) -> list[M]:
    return sorted(members, key=_by_name)
