"""Standing answers to "which devices…?" and "how many…?", so that no round walks the fleet.

A question costs one walk when it is first put. From then on, only the devices that have changed
are looked at again.
"""

import bisect
import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, Generic, Protocol, TypeVar, cast, overload

from covey.sampling import Enrolled

L = TypeVar("L", bound=Hashable)

_Place = tuple[int, str, str]
"""Rank, name, address: an order that depends on neither keys nor arrival."""
_MOST_MOVES = 1000
"""To shift a sorted list so many times costs about as much as to sort it again."""


class Indexed(Enrolled, Protocol):
    """What the index needs of a device."""

    @property
    def back_at(self) -> float | None: ...


D = TypeVar("D", bound=Indexed)
Test = Callable[[D, float], bool]
"""Of a device, and the time by which it must be in reach."""
Rank = Callable[[D], int]


class _Places:
    """A set of places, sorted only when their order is asked for. Most questions need a count."""

    def __init__(self) -> None:
        self._sorted: list[_Place] = []
        self._added: dict[_Place, None] = {}
        self._removed: set[_Place] = set()

    def __len__(self) -> int:
        return len(self._sorted) + len(self._added) - len(self._removed)

    def add(self, place: _Place) -> None:
        if place in self._removed:
            self._removed.remove(place)
        else:
            self._added[place] = None

    def remove(self, place: _Place) -> None:
        if place in self._added:
            del self._added[place]
        else:
            self._removed.add(place)

    def in_order(self) -> list[_Place]:
        places, added, removed = self._sorted, self._added, self._removed
        if not (added or removed):
            return places
        if len(added) + len(removed) > _MOST_MOVES:
            places[:] = sorted([*(each for each in places if each not in removed), *added])
        else:
            for place in removed:
                del places[bisect.bisect_left(places, place)]
            for place in added:
                bisect.insort(places, place)
        self._added, self._removed = {}, set()
        return places


class DeviceGroup(Sequence[D]):
    """The devices that pass a test, by rank and then name. Use it before any device changes."""

    def __init__(self, index: "_Index[D]", cohort: str, gaps: Sequence[int] = ()) -> None:
        self._index, self._cohort, self._places = index, cohort, index.places[cohort]
        self._gaps = gaps
        """For each device that is left out, how many of those kept come before it."""

    def __len__(self) -> int:
        return len(self._places) - len(self._gaps)

    @overload
    def __getitem__(self, at: int) -> D: ...
    @overload
    def __getitem__(self, at: slice) -> list[D]: ...
    def __getitem__(self, at: int | slice) -> D | list[D]:
        if isinstance(at, slice):
            return [self[each] for each in range(len(self))[at]]
        at = range(len(self))[at]
        return self._index.devices[self._places.in_order()[at + bisect.bisect(self._gaps, at)][2]]

    def __contains__(self, device: object) -> bool:
        return self._place_of(cast(Indexed, device).address) is not None

    def _place_of(self, address: str) -> _Place | None:
        assert not self._gaps
        filed = self._index.filed.get(address)
        return filed[0] if filed and self._cohort in ("", filed[1]) else None

    def without(self, addresses: Iterable[str]) -> "DeviceGroup[D]":
        places = filter(None, map(self._place_of, set(addresses)))
        gone = sorted(bisect.bisect_left(self._places.in_order(), each) for each in places)
        return DeviceGroup(self._index, self._cohort, [at - count for count, at in enumerate(gone)])


class _Index(Generic[D]):
    def __init__(self, devices: dict[str, D], test: Test[D], rank: Rank[D] | None) -> None:
        self.devices, self._test, self._rank = devices, test, rank
        self.filed: dict[str, tuple[_Place, str]] = {}
        self.places: dict[str, _Places] = defaultdict(_Places)
        """By cohort. The whole fleet's is under the empty name."""

    def file(self, device: D, by: float, cohort: str) -> None:
        address, after = device.address, None
        if self._test(device, by):
            after = (self._rank(device) if self._rank else 0, device.name, address), cohort
        if (before := self.filed.get(address)) == after:
            return
        if before:
            del self.filed[address]
            for name in {"", before[1]}:
                self.places[name].remove(before[0])
        if after:
            self.filed[address] = after
            for name in {"", cohort}:
                self.places[name].add(after[0])


class _Tally(Generic[D, L]):
    def __init__(self, label: Callable[[D], L | None]) -> None:
        self._label = label
        self._labels: dict[str, L | None] = {}
        self.counts: Counter[L] = Counter()

    def file(self, device: D) -> None:
        before, after = self._labels.get(device.address), self._label(device)
        if before == after:
            return
        self._labels[device.address] = after
        if after is not None:
            self.counts[after] += 1
        if before is not None:
            self.counts[before] -= 1
            if not self.counts[before]:
                del self.counts[before]


class DeviceIndex(Generic[D]):
    """Groups and counts of a job's devices.

    A question is known by its function, so that must not be made anew for each call. It may
    depend only on the device. If anything else that it reads changes, call `forget`.
    """

    def __init__(
        self, devices: dict[str, D], horizon: Callable[[], float], cohort_of: Callable[[D], str]
    ) -> None:
        self._devices, self._horizon, self._cohort_of = devices, horizon, cohort_of
        self.forget()

    def forget(self) -> None:
        self._indexes: dict[tuple[Test[D], Rank[D] | None], _Index[D]] = {}
        self._tallies: dict[object, _Tally[D, Any]] = {}
        self._alarms: list[tuple[float, str]] = []
        self._alarm_of: dict[str, float] = {}
        self._stale = dict(self._devices)

    def touch(self, address: str) -> None:
        """The device has changed, or is about to."""
        self._stale[address] = self._devices[address]

    def group(self, test: Test[D], cohort: str = "", rank: Rank[D] | None = None) -> DeviceGroup[D]:
        by = self._catch_up()
        if (index := self._indexes.get((test, rank))) is None:
            index = self._indexes[test, rank] = _Index(self._devices, test, rank)
            for device in self._devices.values():
                index.file(device, by, self._cohort_of(device))
        return DeviceGroup(index, cohort)

    def tally(self, label: Callable[[D], L | None]) -> Counter[L]:
        """How many devices have each label, of those that have one."""
        self._catch_up()
        if (tally := self._tallies.get(label)) is None:
            tally = self._tallies[label] = _Tally(label)
            for device in self._devices.values():
                tally.file(device)
        return tally.counts

    def _catch_up(self) -> float:
        by = self._horizon()
        stale, self._stale = self._stale, {}
        # A device that has hung up comes into reach without saying anything.
        while self._alarms and self._alarms[0][0] <= by:
            at, address = heapq.heappop(self._alarms)
            if self._alarm_of.get(address) == at:
                del self._alarm_of[address]
                stale[address] = self._devices[address]
        for address, device in stale.items():
            cohort, back_at = self._cohort_of(device), device.back_at
            for index in self._indexes.values():
                index.file(device, by, cohort)
            for tally in self._tallies.values():
                tally.file(device)
            if back_at is not None and by < back_at < self._alarm_of.get(address, math.inf):
                self._alarm_of[address] = back_at
                heapq.heappush(self._alarms, (back_at, address))
        return by
