"""What a device holds of a job: its settings, revisions and labels, and a few sets of weights."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import msgspec

from covey.algorithms import algorithm_of, has_personal_models
from covey.codec import Vector, apply_steps, from_bytes, to_bytes, weights_id
from covey.device_settings import unpack_settings
from covey.errors import CoveyError, GarbageError
from covey.faults import Code, Fault, fault_of
from covey.job import Job
from covey.job.traits import Trait
from covey.memo import Memo
from covey.plan import seeded_weights
from covey.revision import FIRST, ID_BYTES, RevisionStore, id_of
from covey.state.records import Records
from covey.wire.labels import LabelRange, unpack_labels
from covey.wire.messages import WeightsPath
from edge_agent.jobs.work import ModelVersion

_NONE = bytes(ID_BYTES)
_MOST_KEPT_IN_MEMORY = 1 << 19
_REVISIONS_KEPT = 4


@dataclass(frozen=True, slots=True)
class FollowedPath:
    """An effect: how the device came by some weights. Only a gateway acts on it, for its site."""

    graph: bytes
    start: Vector
    steps: list[bytes]
    owner: int = 0


class ModelStore:
    """What can't be read is kept, so that it is not sent again, and `fault` says why."""

    def __init__(self, records: Records, memo: Memo) -> None:
        self._records, self._memo = records, memo
        self.job: Job | None = None
        self.has_peers = self.sends_activations = self.has_personal_models = False
        """What the job is like. These are asked after every event."""
        self.authority = b""
        self.revisions = RevisionStore(records, memo)
        self.ids = [bytes.fromhex(key.partition("/")[2]) for key in records.names("weights/")]
        self._newest: tuple[bytes, bytes] | None = None
        """The next round trains on these, and the one after steps on from them."""
        self._settings_id = self._first_id = _NONE
        self._faults: dict[str, Fault] = {}
        self.labels: dict[str, tuple[LabelRange, ...]] = {}
        self.labels_id = b""
        if (labels := records.get_bytes("labels")) is not None:
            self.labels, self.labels_id = unpack_labels(labels), id_of(labels)
        if (settings := records.get_bytes("settings")) is not None:
            self._read_settings(settings)
        with self._noting_fault("revision"):
            self.revisions.load()
        if self.revisions.first:
            self._first_id = self.revisions.first.id
        elif (unreadable := self.revisions.content(FIRST)) is not None:
            self._first_id = id_of(unreadable)

    @property
    def setup(self) -> bytes:
        return b"".join([self._settings_id, self._first_id, *self.revisions.later_ids])

    @property
    def fault(self) -> Fault | None:
        return next(iter(self._faults.values())) if self._faults else None

    @contextmanager
    def _noting_fault(self, part: str) -> Iterator[None]:
        self._faults.pop(part, None)
        try:
            yield
        except (CoveyError, GarbageError) as error:
            self._faults[part] = fault_of(error, Code.TOO_NEW)

    def take_settings(self, content: bytes) -> bool:
        """True if they are new."""
        if new := self._memo(id_of, content) != self._settings_id:
            self._records.put_bytes("settings", content)
            self._read_settings(content)
            self._faults.pop("data", None)  # The job may have left that revision behind.
        return new

    def _read_settings(self, content: bytes) -> None:
        self._settings_id = self._memo(id_of, content)
        with self._noting_fault("settings"):
            settings = self._memo(unpack_settings, content)
            self.job, self.revisions.graph = settings.job, settings.graph
            self.authority, gives = settings.authority, algorithm_of(self.job).gives
            self.has_peers = Trait.PEERS in gives
            self.sends_activations = Trait.ACTIVATIONS in gives
            self.has_personal_models = has_personal_models(self.job)

    def take_labels(self, content: bytes) -> None:
        self.labels, self.labels_id = unpack_labels(content), id_of(content)
        self._records.put_bytes("labels", content)

    def take_first_revision(self, content: bytes) -> bool:
        """True if it is new."""
        before, self._first_id = self._first_id, self._memo(id_of, content)
        if new := self._first_id != before:
            with self._noting_fault("revision"):
                self.revisions.begin(content)
        return new

    def take_later_revisions(self, contents: Sequence[bytes], in_use: Iterable[bytes]) -> None:
        """Besides those in use, a few of the newest stay, if their graphs do."""
        if not contents:
            return
        revisions, added = self.revisions, list[bytes]()
        with self._noting_fault("data"):
            added += map(revisions.add, contents)
        wanted = revisions.with_graphs([*in_use, *added, revisions.graph or FIRST])
        recent = [x for x in revisions.later.values() if x.graph in wanted][-_REVISIONS_KEPT:]
        revisions.keep_only([*wanted, *(each.id for each in recent)])

    def version(self, revision: bytes, weights: bytes) -> ModelVersion:
        return ModelVersion(self.revisions[revision], self.weights(weights))

    def has(self, revisions: Iterable[bytes], weights: Iterable[bytes]) -> bool:
        return all(each in self.revisions for each in revisions) and set(weights) <= set(self.ids)

    def weights(self, identity: bytes) -> Vector:
        if self._newest and self._newest[0] == identity:
            return from_bytes(self._newest[1])
        return from_bytes(self._records.need_bytes(f"weights/{identity.hex()}"))

    def can_follow(self, path: WeightsPath) -> bool:
        return path.graph in self.revisions and (not path.base or path.base in self.ids)

    def follow(self, path: WeightsPath, content: bytes) -> FollowedPath:
        """Raises `GarbageError` unless the path ends at the very bits that the aggregator has."""
        codec = self.revisions.codec_of(path.graph)
        if path.base is None:
            if len(content) != codec.lossless_bytes:
                raise GarbageError("a snapshot is not the model's size")
            followed = FollowedPath(path.graph, from_bytes(content), [])
        else:
            plan = self.revisions[path.graph].plan
            base = self.weights(path.base) if path.base else self._memo(seeded_weights, plan)
            if base is None:
                raise GarbageError("the plan has no seed")
            try:
                steps = msgspec.msgpack.decode(content, type=list[bytes])
            except msgspec.DecodeError:
                raise GarbageError("the steps can't be read") from None
            if len(base) != codec.size:
                raise GarbageError("the steps start from another model")
            followed = FollowedPath(path.graph, base, steps)
        weights = apply_steps(codec, followed.start, followed.steps)
        if self._memo(weights_id, weights) != path.target:
            raise GarbageError("the weights do not match their hash")
        stored = to_bytes(weights)
        self._records.put_bytes(f"weights/{path.target.hex()}", stored)
        self._newest = (path.target, stored) if len(stored) <= _MOST_KEPT_IN_MEMORY else None
        self.ids = [*(held for held in self.ids if held != path.target), path.target]
        return followed

    def keep_only(self, wanted: Iterable[bytes]) -> None:
        dropped = set(self.ids) - set(wanted)
        for identity in dropped:
            self._records.delete(f"weights/{identity.hex()}")
        self.ids = [held for held in self.ids if held not in dropped]
