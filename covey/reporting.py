"""How a fault leaves a device, and how the aggregator reads it.

A `FaultCode` is made of whole numbers, so it has no room for text. A name goes as its checksum,
and only if it is one that the aggregator itself gave the device.
"""

import zlib
from collections.abc import Iterable

from covey.faults import Code, Fault
from covey.job import Job
from covey.job.section import Section
from covey.revision import RevisionStore
from covey.wire.answers import MOST_NAMES, FaultCode

_KEYS = tuple(
    f"{name}.{key}"
    for name, section in Job.__annotations__.items()
    if isinstance(section, type) and issubclass(section, Section)
    for key in section.__struct_fields__
)


def encode_fault(fault: Fault, job: Job | None, revisions: RevisionStore) -> FaultCode:
    own = set(_own_names(job, revisions)) if fault.names else set()
    names = [_checksum(name) for name in fault.names if name in own]
    return FaultCode(int(fault.code), tuple(names[:MOST_NAMES]), fault.count)


def read_fault(said: FaultCode, job: Job, revisions: RevisionStore) -> Fault:
    own = {_checksum(name): name for name in _own_names(job, revisions)} if said.names else {}
    code = next((each for each in Code if each == said.code), Code.OTHER)  # A newer agent's.
    return Fault(code, tuple(own[each] for each in said.names if each in own), said.count)


def _own_names(job: Job | None, revisions: RevisionStore) -> Iterable[str]:
    yield from _KEYS
    if job:
        data = job.data
        time = (data.time,) if isinstance(data.time, str) else data.time or ()
        yield from filter(None, (*data.channels, data.target, data.group, *time))
    for revision in map(revisions.__getitem__, revisions):
        yield from (*revision.data.channels, *revision.profile.classes)


def _checksum(name: str) -> int:
    return zlib.crc32(name.encode())
