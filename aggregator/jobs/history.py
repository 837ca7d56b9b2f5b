"""The broadcast copy's past: enough steps to bring a device up to date for less than a snapshot.

Weights are named by their hash, and each step leads from a parent to a child. That makes a tree,
as training can be reset to an old release, and as differences all lead from the live one.
"""

from collections.abc import Collection
from dataclasses import dataclass, field

import msgspec

from covey.codec import Vector, from_bytes, to_bytes, weights_id
from covey.state.records import Records
from covey.wire.cost import STEP_FRAMING

_MAX_STEPS = 2000
_ROUTES_KEPT = 1000


class _Tree(msgspec.Struct):
    seeded: bytes = b""
    """The weights that any device can make from the plan's seed."""
    steps: dict[bytes, tuple[bytes, int]] = {}
    """Child → (parent, the step's size), oldest first."""
    whole: list[bytes] = []
    """Weights that are stored in full."""


@dataclass(frozen=True, slots=True)
class Route:
    """How to get from weights that a device holds to those that it needs."""

    target: bytes
    base: bytes | None
    """As in a `WeightsPath`: empty for the seed, None for a snapshot."""
    through: tuple[bytes, ...] = ()
    size: int = field(default=0, compare=False)
    """About how many bytes it takes."""


class History:
    """A job's stored weights, and the steps between them."""

    def __init__(self, records: Records) -> None:
        self._records = records
        self._tree = records.get("history", _Tree) or _Tree()
        self._routes: dict[tuple[bytes, frozenset[bytes]], Route] = {}
        """Most of a fleet takes the same few."""

    def weights(self, identity: bytes) -> Vector:
        return from_bytes(self._records.need_bytes(f"weights/{identity.hex()}"))

    def is_seeded(self, weights: Vector) -> bool:
        return weights_id(weights) == self._tree.seeded

    def begin(self, weights: Vector, *, seeded: bool) -> bytes:
        identity = weights_id(weights)
        self._tree.seeded = identity if seeded else b""
        return self.store(identity, weights)

    def extend(self, parent: bytes, step: bytes, weights: Vector) -> bytes:
        identity, steps = weights_id(weights), self._tree.steps
        if identity != parent and identity not in steps:
            steps[identity] = parent, len(step)
            self._records.put_bytes(f"step/{identity.hex()}", step)
        # Beyond a snapshot's worth of steps, the snapshot is the smaller catch-up. Twice that
        # is kept, since a release lies some way behind the newest weights.
        total = sum(size for _, size in steps.values())
        while total > 2 * weights.nbytes or len(steps) > _MAX_STEPS:
            oldest = next(iter(steps))
            total -= steps.pop(oldest)[1]
            self._records.delete(f"step/{oldest.hex()}")
        return self.store(identity, weights)

    def store(self, identity: bytes, weights: Vector) -> bytes:
        if identity not in self._tree.whole:
            self._tree.whole.append(identity)
            self._records.put_bytes(f"weights/{identity.hex()}", to_bytes(weights))
        self._records.put("history", self._tree)
        self._routes.clear()
        return identity

    def keep_only(self, wanted: Collection[bytes]) -> None:
        """And the steps that lead to them."""
        for identity in [each for each in self._tree.whole if each not in wanted]:
            self._tree.whole.remove(identity)
            self._records.delete(f"weights/{identity.hex()}")
        steps, on_the_way = self._tree.steps, set[bytes]()
        for at in self._tree.whole:
            while at in steps and at not in on_the_way:
                on_the_way.add(at)
                at = steps[at][0]
        for identity in [each for each in steps if each not in on_the_way]:
            del steps[identity]
            self._records.delete(f"step/{identity.hex()}")
        self._records.put("history", self._tree)
        self._routes.clear()

    def route(self, target: bytes, held: Collection[bytes], snapshot_bytes: int) -> Route:
        """The missed steps or a snapshot, whichever is smaller."""
        key = target, frozenset(held)
        if (route := self._routes.get(key)) is None:
            if len(self._routes) >= _ROUTES_KEPT:
                self._routes.clear()
            route = self._routes[key] = self._find(target, held, snapshot_bytes)
        return route

    def _find(self, target: bytes, held: Collection[bytes], snapshot_bytes: int) -> Route:
        through: list[bytes] = []
        at, size = target, 0
        while at not in held and at != self._tree.seeded:
            if at not in self._tree.steps:
                return Route(target, None, size=snapshot_bytes)
            through.append(at)
            at, step_size = self._tree.steps[at]
            size += step_size + STEP_FRAMING
            if size >= snapshot_bytes:
                return Route(target, None, size=snapshot_bytes)
        return Route(target, at if at in held else b"", tuple(reversed(through)), size)

    def distances(self, target: bytes, snapshot_bytes: int) -> dict[bytes, int]:
        """The bytes of steps from each ancestor that beats a snapshot. The seed's name is empty."""
        distances, at, size = {}, target, 0
        while size < snapshot_bytes and at not in distances:
            distances[at] = size
            if at == self._tree.seeded:
                distances[b""] = size
            elif at in self._tree.steps:
                at, step_size = self._tree.steps[at]
                size += step_size + STEP_FRAMING
        return distances

    def content(self, route: Route) -> bytes:
        if route.base is None:
            return self._records.need_bytes(f"weights/{route.target.hex()}")
        steps = [self._records.need_bytes(f"step/{each.hex()}") for each in route.through]
        return msgspec.msgpack.encode(steps)
