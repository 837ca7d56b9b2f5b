"""What a device holds of the fleet's model: the brief, the kit and a few sets of weights."""

from collections.abc import Callable, Iterable

import msgspec

from covey.codec import Codec, Vector, apply_steps, from_bytes, to_bytes, weights_id
from covey.errors import CoveyError
from covey.job import Job
from covey.plan import seeded_weights
from covey.state.records import Records
from covey.wire.envelope import GarbageError
from covey.wire.messages import Path
from covey.wire.setup import SETUP_ID_BYTES, Kit, setup_id, unpack_brief, unpack_kit

_NONE = bytes(SETUP_ID_BYTES)
_MOST_KEPT_IN_MEMORY = 1 << 19


class Holdings:
    def __init__(self, records: Records) -> None:
        self._records = records
        self.job: Job | None = None
        self.kit: Kit | None = None
        self.codec = Codec(0)
        self.ids = [bytes.fromhex(key.partition("/")[2]) for key in records.names("weights/")]
        self.on_steps: Callable[[Vector, list[bytes]], None] = lambda start, steps: None
        """Told of each path that was followed, so that a gateway can pass it on."""
        self._newest: tuple[bytes, bytes] | None = None
        """The next round trains on these, and the one after steps on from them."""
        self._setup = {"brief": _NONE, "kit": _NONE}
        self._faults = {"brief": "", "kit": ""}
        for part in self._setup:
            if (content := records.get_bytes(part)) is not None:
                self._read(part, content)

    @property
    def setup(self) -> bytes:
        return b"".join(self._setup.values())

    @property
    def fault(self) -> str:
        return self._faults["brief"] or self._faults["kit"]

    def take(self, part: str, content: bytes) -> bool:
        """Keep a brief or a kit; true if it is new. One that can't be read is not sent again."""
        if setup_id(content) == self._setup[part]:
            return False
        self._records.put_bytes(part, content)
        self._read(part, content)
        return True

    def _read(self, part: str, content: bytes) -> None:
        self._setup[part], self._faults[part] = setup_id(content), ""
        try:
            if part == "brief":
                self.job = unpack_brief(content)
            else:
                self.kit = unpack_kit(content)
                self.codec = Codec.for_plan(self.kit.plan)
        except (CoveyError, GarbageError) as error:
            self._faults[part] = error.one_line if isinstance(error, CoveyError) else str(error)

    def weights(self, identity: bytes) -> Vector:
        if self._newest and self._newest[0] == identity:
            return from_bytes(self._newest[1])
        return from_bytes(self._records.need_bytes(f"weights/{identity.hex()}"))

    def can_follow(self, path: Path) -> bool:
        return self.kit is not None and (not path.base or path.base in self.ids)

    def follow(self, path: Path, content: bytes) -> None:
        """Raises `GarbageError` unless the path ends at the very bits that the aggregator has."""
        assert self.kit is not None
        if path.base is None:
            if len(content) != self.codec.lossless_bytes:
                raise GarbageError("a snapshot is not the model's size")
            start = weights = from_bytes(content)
            steps: list[bytes] = []
        else:
            base = self.weights(path.base) if path.base else seeded_weights(self.kit.plan)
            if base is None:
                raise GarbageError("the plan has no seed")
            try:
                steps = msgspec.msgpack.decode(content, type=list[bytes])
            except msgspec.DecodeError:
                raise GarbageError("the steps can't be read") from None
            start, weights = base, apply_steps(self.codec, base, steps)
        if weights_id(weights) != path.target:
            raise GarbageError("the weights do not match their hash")
        self.on_steps(start, steps)
        stored = to_bytes(weights)
        self._records.put_bytes(f"weights/{path.target.hex()}", stored)
        self._newest = (path.target, stored) if len(stored) <= _MOST_KEPT_IN_MEMORY else None
        self.ids = [*(held for held in self.ids if held != path.target), path.target]

    def keep_only(self, wanted: Iterable[bytes]) -> None:
        dropped = set(self.ids) - set(wanted)
        for identity in dropped:
            self._records.delete(f"weights/{identity.hex()}")
        self.ids = [held for held in self.ids if held not in dropped]
