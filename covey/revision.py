"""A revision: all that fixes what a model's weights mean, named by its hash.

Training, the gate, serving and export read the same one. A *compiled* revision has a graph of its
own. An edit to how `[data]` is read makes one that has the graph of another, so only its data
settings are sent and stored.
"""

import dataclasses
import hashlib
import json
import lzma
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import msgspec
from msgspec.structs import replace

from covey.codec import Codec, Vector
from covey.errors import CoveyError, GarbageError
from covey.job.data import Data, merged_aliases
from covey.job.section import in_full
from covey.memo import NO_MEMO, Memo
from covey.plan import Plan, render_model
from covey.plan.halves import WHOLE
from covey.plan.trunk import TRUNK, Trunk
from covey.profile import Profile
from covey.state.records import Records
from covey.wire.fields import MAX_OBJECT_BYTES

ID_BYTES = 4
FIRST = b""
"""How a message names the job's first revision."""
_DERIVED = b"\x01"
"""Starts the content of a revision that has another's graph. A packed one starts with 0."""
_TRUNK = b"\x02"
_DATA, _TASK = "covey.data", "covey.task"
_FILTERS = [{"id": lzma.FILTER_LZMA2, "preset": 9, "dict_size": 1 << 18, "lc": 1, "pb": 0}]
_MAX_EXPANSION = 1000
_NO_CODEC = Codec(0)
_LARGEST_PACKED = 4 << 20  # Beyond this a plan is mostly frozen weights, which do not compress.


def id_of(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()[:ID_BYTES]


@dataclass(frozen=True, eq=False)
class Revision:
    """The settings that fix a model's inputs and outputs. It never changes."""

    id: bytes
    task: str
    data: Data
    """How readings become windows: channels, units of time, sampling period, missing values."""
    profile: Profile
    """The classes and the normalisation."""
    plan: Plan
    """The graphs. Its metadata repeats the task and the data settings, for the released file."""
    graph: bytes = FIRST
    """The name of the compiled revision whose graph it has."""
    trunk: Trunk | None = None

    @classmethod
    def of(cls, plan: Plan, profile: Profile, id: bytes = b"", graph: bytes = FIRST) -> "Revision":
        data = _decode_data(plan.metadata[_DATA])
        return cls(id, plan.metadata[_TASK], data, profile, plan, graph)

    @property
    def is_trainable(self) -> bool:
        """One that was proposed as a finished model has no weights apart from its graph."""
        return bool(self.plan.tensors)

    @property
    def trunk_id(self) -> bytes:
        """Empty if it reads no trunk's features."""
        return bytes.fromhex(self.plan.metadata.get(TRUNK, ""))

    @property
    def whole_id(self) -> bytes:
        """Empty unless it is the front of a split model."""
        return bytes.fromhex(self.plan.metadata.get(WHOLE, ""))

    @property
    def whole_graph(self) -> bytes:
        """Its own, unless it is the front of a split model."""
        return self.whole_id or self.graph

    def with_trunk(self, trunk: Trunk | None) -> "Revision":
        return dataclasses.replace(self, trunk=trunk)

    @property
    def data_settings(self) -> str:
        return self.plan.metadata[_DATA]

    def data_under(self, current: Data) -> Data:
        """Its data settings, with those of the job's that change no input of the model.

        So a live release is judged by today's labels, and finds a column that has been renamed.
        """
        aliases = merged_aliases(self.data.aliases, current.aliases)
        only_added = aliases == merged_aliases(current.aliases, {})
        return replace(
            self.data,
            aliases=current.aliases if only_added else aliases,
            labels=current.labels,
            held_out=current.held_out,
            store_mb=current.store_mb,
        )

    def with_data(self, settings: str) -> "Revision":
        """The revision that has this one's graph, and other data settings."""
        plan = replace(self.plan, metadata=self.plan.metadata | {_DATA: settings})
        return Revision.of(plan, self.profile, id_of(self.id + settings.encode()), self.graph)

    def render(self, weights: Vector, number: int, metadata: dict[str, str]) -> bytes:
        """A release's ONNX file: the same bytes on the aggregator and on every device."""
        # With the profile in it, the file alone is enough to serve and to watch the sensors.
        profile = json.dumps(msgspec.to_builtins(self.profile), separators=(",", ":"))
        known = {"covey.release": str(number), "covey.profile": profile}
        plan = self.trunk.under(self.plan) if self.trunk else self.plan
        return render_model(plan, weights, known | metadata)

    def render_head(self, weights: Vector) -> bytes:
        """The model to score examples with. With a trunk, those are its features."""
        return self.with_trunk(None).render(weights, 0, {})


def encode_data(data: Data) -> str:
    """With every default written out, so that a better one changes no revision and no release."""
    return msgspec.json.encode(in_full(data)).decode()


def _decode_data(settings: str) -> Data:
    fields = msgspec.json.decode(settings, type=dict[str, Any])
    if isinstance(missing := fields.get("missing"), list):  # Format 1 stored a NaN as null.
        fields["missing"] = [value for value in missing if value is not None]
    return msgspec.convert(fields, Data)


def pack_revision(plan: Plan, profile: Profile) -> bytes:
    """A compiled revision: its unpacked size (0 if it is stored as it is), then its content."""
    plain = msgspec.msgpack.encode((plan, profile))
    if len(plain) <= _LARGEST_PACKED:
        packed = lzma.compress(plain, lzma.FORMAT_RAW, filters=_FILTERS)
        if len(plain) <= _MAX_EXPANSION * len(packed):
            return len(plain).to_bytes(4) + packed
    if len(plain) + 4 > MAX_OBJECT_BYTES:
        raise CoveyError("the model is over 512 MiB", "Use a smaller architecture.")
    return bytes(4) + plain


def unpack_revision(content: bytes, first: bool = True) -> Revision:
    size, plain = int.from_bytes(content[:4]), content[4:]
    if size:
        if size > min(_LARGEST_PACKED, _MAX_EXPANSION * len(plain)):
            raise GarbageError("a revision claims to unpack to more than any may")
        unpacker = lzma.LZMADecompressor(lzma.FORMAT_RAW, filters=_FILTERS)
        try:
            plain = unpacker.decompress(plain, max_length=size + 1)
        except lzma.LZMAError:
            raise GarbageError("a revision does not unpack") from None
        if len(plain) != size or not unpacker.eof:
            raise GarbageError("a revision is not the size that it claims")
    try:
        plan, profile = msgspec.msgpack.decode(plain, type=tuple[Plan, Profile])
        id = id_of(content)
        return Revision.of(plan, profile, id, FIRST if first else id)
    except (msgspec.DecodeError, KeyError) as error:
        raise too_new("plan", error) from None


def pack_trunk(trunk: Trunk) -> bytes:
    return _TRUNK + msgspec.msgpack.encode(trunk)


def _unpack_trunk(content: bytes) -> tuple[bytes, Trunk]:
    return id_of(content), msgspec.msgpack.decode(memoryview(content)[1:], type=Trunk)


def too_new(what: str, cause: object) -> CoveyError:
    return CoveyError(f"this agent can't read the fleet's {what} ({cause})", "Upgrade the agent.")


class RevisionStore:
    """A job's revisions, on the aggregator or on a device. `load` reads the stored ones."""

    def __init__(self, records: Records, memo: Memo = NO_MEMO) -> None:
        self._records, self._memo = records, memo
        self.first: Revision | None = None
        self.later: dict[bytes, Revision] = {}
        """By id, oldest first."""
        self.trunks: dict[bytes, Trunk] = {}
        """By id. They are stored and sent as the later revisions are."""
        self.graph: bytes | None = FIRST
        """The compiled revision that rounds train, as the job's settings say; None between two."""
        self._codecs: dict[bytes, Codec] = {}
        self._sizes: dict[bytes, int] = {}

    def load(self) -> None:
        """Raises `CoveyError` or `GarbageError` if one can't be read."""
        if (packed := self.content(FIRST)) is not None:
            self.first, self._sizes[FIRST] = self._memo(unpack_revision, packed), len(packed)
        for name in self._records.get("revisions", list[bytes]) or ():
            self._admit(self._records.need_bytes(_key(name)))
        self._attach_trunks()

    def begin(self, packed: bytes) -> None:
        if self.first:  # It is another model altogether.
            self.keep_only(())
        self._records.put_bytes(_key(FIRST), packed)
        self._codecs.clear()
        self.load()

    def content(self, name: bytes) -> bytes | None:
        """As it is stored and sent."""
        return self._records.get_bytes(_key(name))

    @property
    def profiling(self) -> bool:
        """Whether the job waits for a graph, to be compiled from what devices say of their data."""
        return self.graph is None or (self.graph == FIRST and self.first is None)

    @property
    def current(self) -> Revision | None:
        """The compiled revision that rounds train, if it is here."""
        return self[self.graph] if self.graph is not None and self.graph in self else None

    @property
    def codec(self) -> Codec:
        """Of the weights that rounds train."""
        return _NO_CODEC if self.graph is None or not self.current else self.codec_of(self.graph)

    @property
    def packed_bytes(self) -> int:
        return 0 if self.graph is None else self._sizes.get(self.graph, 0)

    def codec_of(self, name: bytes) -> Codec:
        if (graph := self[name].graph) not in self._codecs:
            self._codecs[graph] = self._memo(Codec.for_plan, self[graph].plan, self._memo)
        return self._codecs[graph]

    def __contains__(self, name: bytes) -> bool:
        return self.first is not None if name == FIRST else name in self.later

    def __getitem__(self, name: bytes) -> Revision:
        if name != FIRST:
            return self.later[name]
        assert self.first is not None
        return self.first

    def __iter__(self) -> Iterator[bytes]:
        """Their names. A graph comes before the revisions that have it."""
        return iter([FIRST] * (self.first is not None) + [*self.later])

    def with_graphs(self, names: Iterable[bytes]) -> list[bytes]:
        """Those of them that are here, each after the revision whose graph it has."""
        pairs = ((self[name].graph, name) for name in names if name in self)
        return list(dict.fromkeys(name for pair in pairs for name in pair))

    @property
    def later_ids(self) -> list[bytes]:
        """Of all that it holds but the first revision."""
        return [*self.later, *self.trunks]

    def trunks_of(self, names: Iterable[bytes]) -> list[bytes]:
        ids = (self[name].trunk_id for name in names if name in self)
        return [each for each in dict.fromkeys(ids) if each]

    def name_for(self, data: Data, graph: bytes | None = None) -> bytes:
        """Of the revision with that graph, or the current, and these settings. It may be made."""
        graph = self.graph if graph is None else graph
        assert graph is not None
        same = (n for n in self if self[n].graph == graph and self[n].data == data)
        if (name := next(same, None)) is None:
            name = self.add(_DERIVED + msgspec.msgpack.encode((graph, encode_data(data))))
        return name

    def whole_of(self, name: bytes) -> bytes:
        """The same revision, unless that is the front of a split model."""
        whole = self[name].whole_id
        return self.name_for(self[name].data, whole) if whole else name

    def front_of(self, name: bytes) -> bytes:
        """The same revision, unless that is the whole of a split model."""
        fronts = [self[x].graph for x in self if self[x].whole_id == self[name].graph != FIRST]
        return self.name_for(self[name].data, fronts[-1]) if fronts else name

    def add(self, content: bytes) -> bytes:
        """A revision after the first, or a trunk. Returns its name."""
        if self.first and content == self.content(FIRST):
            return FIRST
        name = self._admit(content)
        self._records.put_bytes(_key(name), content)
        self._records.put("revisions", self.later_ids)
        self._attach_trunks()
        return name

    def keep_only(self, names: Iterable[bytes]) -> None:
        """The first stays too, and so do the graphs, the trunks and the other halves of these."""
        kept = self.with_graphs(names)
        halves = [{self[x].graph, self[x].whole_id} for x in self if self[x].whole_id]
        kept += [x for pair in halves if pair.intersection(kept) for x in pair]
        for name in set(self.later_ids) - {*kept, *self.trunks_of([FIRST, *kept])}:
            for held in (self.later, self.trunks, self._codecs):
                held.pop(name, None)
            self._records.delete(_key(name))
            self._records.put("revisions", self.later_ids)

    def _attach_trunks(self) -> None:
        def attached(revision: Revision) -> Revision:
            trunk = None if revision.trunk else self.trunks.get(revision.trunk_id)
            return self._memo(Revision.with_trunk, revision, trunk) if trunk else revision

        if self.trunks:
            self.first = self.first and attached(self.first)
            self.later = {name: attached(each) for name, each in self.later.items()}

    def _admit(self, content: bytes) -> bytes:
        try:
            if content[:1] == _TRUNK:
                name, trunk = self._memo(_unpack_trunk, content)
                self.trunks.setdefault(name, trunk)
                return name
            if content[:1] == _DERIVED:
                graph, settings = msgspec.msgpack.decode(content[1:], type=tuple[bytes, str])
                if graph not in self:
                    raise GarbageError("a revision came without its graph")
                revision = self._memo(Revision.with_data, self[graph], settings)
            else:
                revision = self._memo(unpack_revision, content, False)
                self._sizes[revision.id] = len(content)
        except msgspec.DecodeError as error:
            raise too_new("data settings", error) from None
        self.later[revision.id] = revision
        return revision.id


def _key(name: bytes) -> str:
    return f"revisions/{name.hex()}" if name else "revision"


@dataclass(frozen=True, slots=True)
class HeldSetup:
    """The ids in a report's `setup`."""

    settings: bytes
    first: bytes
    later: list[bytes]

    def lacks(self, names: Iterable[bytes]) -> list[bytes]:
        """The later revisions among these that the device does not hold, each once."""
        return [name for name in dict.fromkeys(names) if name != FIRST and name not in self.later]


def split_setup(setup: bytes) -> HeldSetup:
    later = [setup[at : at + ID_BYTES] for at in range(2 * ID_BYTES, len(setup), ID_BYTES)]
    return HeldSetup(setup[:ID_BYTES], setup[ID_BYTES : 2 * ID_BYTES], later)
