"""One page of the device table: searched, filtered and sorted."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from aggregator.monitoring.device_status import STATES, DeviceStatus
from covey.errors import InputError

MOST_ROWS = 1000

_ORDERS: dict[str, Callable[[DeviceStatus], Any]] = {
    "attention": lambda each: each.attention,
    "id": lambda each: each.id,
    "state": lambda each: STATES.index(each.state),
    "release": lambda each: each.release or 0,
    "windows": lambda each: each.windows or 0,
    "updates": lambda each: each.updates["merged"],
    "traffic": lambda each: each.traffic.up + each.traffic.down,
    "last_contact": lambda each: each.last_contact,
}


class DeviceSearch(msgspec.Struct, forbid_unknown_fields=True):
    """A request for some of the devices: filters, an order and a page."""

    search: Annotated[str, Meta(max_length=200)] = ""
    """Words that must all be in its id, state, tags, reason or drift, in any case."""
    job: str | None = None
    id: str | None = None
    state: str | None = None
    """A revoked device matches the filters below only with `state=revoked`."""
    release: int | None = None
    """0 is none."""
    drifting: bool | None = None
    troubled: bool | None = None
    """It has a reason, or drift."""
    sort: str = "attention"
    """`attention`, `id`, `state`, `release`, `windows`, `updates`, `traffic` or `last_contact`. A
    `-` in front reverses it."""
    offset: Annotated[int, Meta(ge=0)] = 0
    limit: Annotated[int, Meta(ge=1, le=MOST_ROWS)] = 50
    """At most 1,000."""


class Page(msgspec.Struct):
    """The devices that a search found, one page of them."""

    matched: int
    offset: int
    devices: list[DeviceStatus]


def parse_query(parameters: Mapping[str, str]) -> DeviceSearch:
    try:
        query = msgspec.convert(dict(parameters), DeviceSearch, strict=False)
    except msgspec.ValidationError as error:
        known = ", ".join(DeviceSearch.__struct_fields__)
        raise InputError(f"the query can't be used: {error}", f"It takes: {known}.") from None
    if query.state not in (None, *STATES):
        raise InputError(f'"{query.state}" is not a state', f"They are: {', '.join(STATES)}.")
    if query.sort.removeprefix("-") not in _ORDERS:
        raise InputError(
            f'devices can\'t be sorted by "{query.sort}"',
            f"Use one of {', '.join(_ORDERS)}, with - in front to reverse it.",
        )
    return query


def find(devices: list[DeviceStatus], query: DeviceSearch) -> Page:
    words = query.search.casefold().split()
    found = [
        each
        for each in devices
        if query.id in (None, each.id)
        and query.state in (None, each.state)
        and (
            query.release is None or (query.release == (each.release or 0) and _counts(each, query))
        )
        and query.drifting in (None, bool(each.drift) and _counts(each, query))
        and query.troubled in (None, bool(each.reason or each.drift) and _counts(each, query))
        and (not words or _mentions(each, words))
    ]
    found.sort(key=_ORDERS[query.sort.removeprefix("-")], reverse=query.sort.startswith("-"))
    return Page(len(found), query.offset, found[query.offset : query.offset + query.limit])


def _counts(device: DeviceStatus, query: DeviceSearch) -> bool:
    """As in the status's totals, a revoked device does not, unless those are asked for."""
    return device.state != "revoked" or query.state == "revoked"


def _mentions(device: DeviceStatus, words: list[str]) -> bool:
    tags = " ".join([f"{key}={value}" for key, value in device.tags.items()])
    text = " ".join(
        [device.id, device.state, tags, device.reason or "", device.drift or ""]
    ).casefold()
    return all(word in text for word in words)
