"""A revision: all that fixes what a model's weights mean, named by its hash.

Training, the gate, serving and export read the same one. A job's first revision is compiled from
the devices' data. An edit to `[data]` makes a later one, which has the same graph, so only its
data settings are sent and stored.
"""

import hashlib
import json
import lzma
from collections.abc import Collection, Iterable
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
from covey.profile import Profile
from covey.state.records import Records
from covey.wire.fields import MAX_OBJECT_BYTES

ID_BYTES = 4
FIRST = b""
"""How a message names the job's first revision."""
_DATA, _TASK = "covey.data", "covey.task"
_FILTERS = [{"id": lzma.FILTER_LZMA2, "preset": 9, "dict_size": 1 << 18, "lc": 1, "pb": 0}]
_MAX_EXPANSION = 1000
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

    @classmethod
    def of(cls, plan: Plan, profile: Profile, id: bytes = b"") -> "Revision":
        return cls(id, plan.metadata[_TASK], _decode_data(plan.metadata[_DATA]), profile, plan)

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
        return Revision.of(plan, self.profile, id_of(self.id + settings.encode()))

    def render(self, weights: Vector, number: int, metadata: dict[str, str]) -> bytes:
        """A release's ONNX file: the same bytes on the aggregator and on every device."""
        # With the profile in it, the file alone is enough to serve and to watch the sensors.
        profile = json.dumps(msgspec.to_builtins(self.profile), separators=(",", ":"))
        known = {"covey.release": str(number), "covey.profile": profile}
        return render_model(self.plan, weights, known | metadata)


def encode_data(data: Data) -> str:
    """With every default written out, so that a better one changes no revision and no release."""
    return msgspec.json.encode(in_full(data)).decode()


def _decode_data(settings: str) -> Data:
    fields = msgspec.json.decode(settings, type=dict[str, Any])
    if isinstance(missing := fields.get("missing"), list):  # Format 1 stored a NaN as null.
        fields["missing"] = [value for value in missing if value is not None]
    return msgspec.convert(fields, Data)


def pack_revision(plan: Plan, profile: Profile) -> bytes:
    """A first revision: its unpacked size (0 if it is stored as it is), then its content."""
    plain = msgspec.msgpack.encode((plan, profile))
    if len(plain) <= _LARGEST_PACKED:
        packed = lzma.compress(plain, lzma.FORMAT_RAW, filters=_FILTERS)
        if len(plain) <= _MAX_EXPANSION * len(packed):
            return len(plain).to_bytes(4) + packed
    if len(plain) + 4 > MAX_OBJECT_BYTES:
        raise CoveyError("the model is over 512 MiB", "Use a smaller architecture.")
    return bytes(4) + plain


def unpack_revision(content: bytes) -> Revision:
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
        return Revision.of(plan, profile, id_of(content))
    except (msgspec.DecodeError, KeyError) as error:
        raise too_new("plan", error) from None


def too_new(what: str, cause: object) -> CoveyError:
    return CoveyError(f"this agent can't read the fleet's {what} ({cause})", "Upgrade the agent.")


class RevisionStore:
    """A job's revisions, on the aggregator or on a device. `load` reads the stored ones."""

    def __init__(self, records: Records, memo: Memo = NO_MEMO) -> None:
        self._records, self._memo = records, memo
        self.first: Revision | None = None
        self.packed_bytes = 0
        self.codec = Codec(0)
        self.later: dict[bytes, Revision] = {}
        """By id, oldest first."""

    def load(self) -> None:
        """Raises `CoveyError` or `GarbageError` if one can't be read."""
        if (packed := self._records.get_bytes("revision")) is not None:
            first = self._memo(unpack_revision, packed)
            self.first, self.packed_bytes, self.later = first, len(packed), {}
            self.codec = self._memo(Codec.for_plan, first.plan, self._memo)
            for settings in self._records.get("revisions", list[str]) or ():
                self._admit(settings)

    def begin(self, packed: bytes) -> None:
        self._records.put_bytes("revision", packed)
        self._records.delete("revisions")
        self.load()

    def packed(self) -> bytes | None:
        return self._records.get_bytes("revision")

    def __contains__(self, name: bytes) -> bool:
        return self.first is not None and (name == FIRST or name in self.later)

    def __getitem__(self, name: bytes) -> Revision:
        assert self.first is not None
        return self.first if name == FIRST else self.later[name]

    def name_for(self, data: Data) -> bytes:
        """Of the revision with these data settings, which is made if it is new."""
        known = (name for name in (FIRST, *self.later) if self[name].data == data)
        name = next(known, None)
        return self.add(encode_data(data)) if name is None else name

    def add(self, settings: str) -> bytes:
        name = self._admit(settings)
        self._save()
        return name

    def keep_only(self, names: Collection[bytes]) -> None:
        if any(name not in names for name in self.later):
            self.later = {name: each for name, each in self.later.items() if name in names}
            self._save()

    def _admit(self, settings: str) -> bytes:
        try:
            revision = self._memo(Revision.with_data, self[FIRST], settings)
        except msgspec.DecodeError as error:
            raise too_new("data settings", error) from None
        self.later[revision.id] = revision
        return revision.id

    def _save(self) -> None:
        self._records.put("revisions", [each.data_settings for each in self.later.values()])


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
