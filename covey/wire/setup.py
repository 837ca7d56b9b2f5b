"""What a device is sent once: the brief (its part of the job), and the kit (plan and profile)."""

import hashlib
import json
import lzma

import msgspec

from covey.codec import Vector
from covey.errors import CoveyError
from covey.job import Job
from covey.job.aggregate import Aggregate
from covey.job.model import Model, Optimiser
from covey.job.release import Releasing
from covey.job.traffic import Compression
from covey.job.train import Train
from covey.plan import Plan, render_model
from covey.plan.schedule import personal_with_rate
from covey.profile import Profile
from covey.reuse import reusable
from covey.wire.envelope import GarbageError
from covey.wire.fields import MAX_OBJECT_BYTES

SETUP_ID_BYTES = 4
_FILTERS = [{"id": lzma.FILTER_LZMA2, "preset": 9, "dict_size": 1 << 18, "lc": 1, "pb": 0}]
_FOR_GATEWAYS = "devices_per_round", "selection", "quorum", "deadline"
_MAX_EXPANSION = 1000
_LARGEST_PACKED = 4 << 20  # Beyond this a kit is mostly frozen weights, which do not compress.


class Kit(msgspec.Struct, frozen=True, array_like=True):
    plan: Plan
    profile: Profile

    @reusable
    def render(self, weights: Vector, number: int, metadata: dict[str, str]) -> bytes:
        """A release's ONNX file: the same bytes on the aggregator and on every device."""
        # With the profile in it, the file alone is enough to serve and to watch the sensors.
        profile = json.dumps(msgspec.to_builtins(self.profile), separators=(",", ":"))
        known = {"covey.release": str(number), "covey.profile": profile}
        return render_model(self.plan, weights, known | metadata)


@reusable
def setup_id(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()[:SETUP_ID_BYTES]


def pack_brief(job: Job) -> bytes:
    """Only what a device acts on, so that other edits cost no traffic and no path leaks."""
    method = "local" if job.train.method == "ridge" else job.train.method  # Ridge is a query.
    votes_by_rule = job.privacy.epsilon and job.release.rule != "always"
    merging = ("cap", "rate", "momentum") if method == "scaffold" else ("cap",)
    brief = Job(
        name=job.name,
        data=job.data,
        model=Model(task=job.model.task),
        optimiser=Optimiser(
            batch_size=job.optimiser.batch_size,
            proximal=job.optimiser.proximal,
            clip=0 if method == "gradient" else Optimiser().clip,
        ),
        train=Train(
            method=method,
            epochs=job.train.epochs,
            steps=job.train.steps,
            seed=job.train.seed,
            **{key: getattr(job.train, key) for key in _FOR_GATEWAYS},
        ),
        aggregate=Aggregate(**{key: getattr(job.aggregate, key) for key in merging}),
        augment=job.augment,
        personal=personal_with_rate(job),
        upload=job.upload,
        compression=Compression(
            values=job.compression.values, error_feedback=job.compression.error_feedback
        ),
        link=job.link,
        anomaly=job.anomaly,
        release=Releasing(rule=job.release.rule)
        if job.data.held_out == 0 or votes_by_rule
        else Releasing(),
        privacy=job.privacy,
    )
    return msgspec.msgpack.encode(brief)


@reusable
def unpack_brief(content: bytes) -> Job:
    try:
        return msgspec.msgpack.decode(content, type=Job)
    except msgspec.DecodeError as error:
        raise _too_new("job", error) from None


def pack_kit(kit: Kit) -> bytes:
    """The unpacked size (0 if it is stored as it is), then the kit."""
    plain = msgspec.msgpack.encode(kit)
    if len(plain) <= _LARGEST_PACKED:
        packed = lzma.compress(plain, lzma.FORMAT_RAW, filters=_FILTERS)
        if len(plain) <= _MAX_EXPANSION * len(packed):
            return len(plain).to_bytes(4) + packed
    if len(plain) + 4 > MAX_OBJECT_BYTES:
        raise CoveyError("the model is over 512 MiB", "Use a smaller architecture.")
    return bytes(4) + plain


@reusable
def unpack_kit(content: bytes) -> Kit:
    size, plain = int.from_bytes(content[:4]), content[4:]
    if size:
        if size > min(_LARGEST_PACKED, _MAX_EXPANSION * len(plain)):
            raise GarbageError("a kit claims to unpack to more than any may")
        unpacker = lzma.LZMADecompressor(lzma.FORMAT_RAW, filters=_FILTERS)
        try:
            plain = unpacker.decompress(plain, max_length=size + 1)
        except lzma.LZMAError:
            raise GarbageError("a kit does not unpack") from None
        if len(plain) != size or not unpacker.eof:
            raise GarbageError("a kit is not the size that it claims")
    try:
        return msgspec.msgpack.decode(plain, type=Kit)
    except msgspec.DecodeError as error:
        raise _too_new("plan", error) from None


def _too_new(what: str, error: Exception) -> CoveyError:
    return CoveyError(f"this agent can't read the fleet's {what} ({error})", "Upgrade the agent.")
