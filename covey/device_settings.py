"""The part of a job that a device acts on. Other edits cost no traffic, and no path leaks."""

from dataclasses import dataclass
from typing import TypeVar

import msgspec

from covey.algorithms import ALGORITHMS, algorithm_of
from covey.job import Job
from covey.job.model import ModelSettings
from covey.job.section import Section
from covey.job.traits import Trait
from covey.plan.schedule import personal_with_rate
from covey.revision import FIRST, too_new
from covey.sources import SOURCES, source_of
from covey.tasks import TASKS

S = TypeVar("S", bound=Section)
_FOR_GATEWAYS = "devices_per_round", "selection", "quorum", "deadline"


class _Sent(Job, frozen=True, kw_only=True):
    built: bytes | None = FIRST
    authority: bytes = b""


@dataclass(frozen=True)
class DeviceSettings:
    """What a device is told of a job."""

    job: Job
    graph: bytes | None = FIRST
    """The compiled revision that rounds train; None while the next is being profiled."""
    authority: bytes = b""
    """From a gateway: the chain of its aggregator's keys."""


def pack_settings(job: Job, graph: bytes | None = FIRST, authority: bytes = b"") -> bytes:
    votes_by_rule = job.privacy.epsilon is not None
    algorithm = algorithm_of(job)
    has_clips = Trait.ROWS not in source_of(job.data).gives  # Only a listed class is a label.

    def own(section: str) -> list[str]:
        keys = (each.split(".") for each in algorithm.device_keys)
        return [key for name, key in keys if name == section]

    settings = _Sent(
        name=job.name,
        devices=job.devices,
        data=job.data,
        model=ModelSettings(task=job.model.task, classes=job.model.classes if has_clips else ()),
        optimiser=_only(job.optimiser, "batch_size", "proximal", *own("optimiser")),
        train=_only(
            job.train, "method", "epochs", "steps", "seed", "screen", *_FOR_GATEWAYS, *own("train")
        ),
        aggregate=_only(job.aggregate, "cap", *own("aggregate")),
        augment=job.augment,
        personal=personal_with_rate(job),
        upload=job.upload,
        compression=_only(job.compression, "values", "error_feedback", *own("compression")),
        link=job.link,
        anomaly=job.anomaly,
        forecast=job.forecast,
        life=job.life,
        events=job.events,
        release=_only(job.release, *["rule"] * votes_by_rule),
        privacy=job.privacy,
        built=graph,
        authority=authority,
    )
    if name := algorithm.section:
        settings = msgspec.structs.replace(
            settings, **{name: _only(getattr(job, name), *own(name))}
        )
    return msgspec.msgpack.encode(settings)


def unpack_settings(content: bytes) -> DeviceSettings:
    try:
        job = msgspec.msgpack.decode(content, type=_Sent)
    except msgspec.DecodeError as error:
        raise too_new("job", error) from None
    rows = (job.data.source, SOURCES), (job.model.task, TASKS), (job.train.method, ALGORITHMS)
    for name, table in rows:
        if name not in table:
            raise too_new("job", f'it does not know "{name}"')
    return DeviceSettings(
        Job(**{k: getattr(job, k) for k in Job.__struct_fields__}), job.built, job.authority
    )


def _only(section: S, *keys: str) -> S:
    """With its other keys at their defaults, which are not sent."""
    return type(section)(**{key: getattr(section, key) for key in keys})
