"""The scenario file: the links, speeds, hours and faults that a simulated fleet meets."""

import fnmatch
import math
import random
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from covey.errors import InputError, did_you_mean
from covey.job import Job
from covey.job.section import Section
from covey.job.toml_file import read_table
from covey.job.traits import Trait
from covey.job_file import with_settings
from covey.tasks import task_of
from covey.wire.fields import Name
from simulations.virtual import LATENCY, WORK_SECONDS

SETTING_PREFIX = "scenario."
FAULTS = "flip_labels", "flip_signs", "scale"
_MAX_GROUPS = 100

Seconds = Annotated[float, Meta(gt=0, le=1e6)]
Share = Annotated[float, Meta(ge=0, lt=1)]
Rate = Annotated[float, Meta(ge=0.1)]


class LinkProfile(Section, frozen=True, kw_only=True):
    """The delay, rates and share of lost messages of a device's link."""

    latency: Annotated[float, Meta(ge=0.001, le=3600)] = LATENCY
    """Seconds, one way."""
    up_kbps: Rate = math.inf
    down_kbps: Rate = math.inf
    loss: Annotated[float, Meta(ge=0, le=0.9)] = 0.0


LINKS = {
    "ideal": LinkProfile(),
    "lte": LinkProfile(latency=0.05, up_kbps=5000, down_kbps=20_000, loss=0.001),
    "nb-iot": LinkProfile(latency=1.5, up_kbps=20, down_kbps=25, loss=0.01),
    "satellite": LinkProfile(latency=0.7, up_kbps=128, down_kbps=512, loss=0.02),
}


class Conditions(Section, frozen=True, kw_only=True):
    """What a device meets. At the top of a scenario file, these keys apply to every device."""

    link: LinkProfile = LinkProfile()
    """A name, or `{ latency = 0.3, up_kbps = 64, down_kbps = 256, loss = 0.01 }`."""
    work_seconds: tuple[Seconds, Seconds] = (WORK_SECONDS, WORK_SECONDS)
    """A round's training. With `[low, high]`, each device draws its own, evenly over the
    logarithm."""
    hours_per_day: Annotated[float, Meta(ge=0.1, le=24)] = 24
    """How long the link is up, from a time that each device draws."""
    outage_after: Annotated[int, Meta(ge=1)] = 1
    """The round after which the outage starts."""
    outage_hours: Annotated[float, Meta(ge=0, le=10_000)] = 0.0
    """The uplink is down for so long. A site's own broker stays up."""
    shares_readings: bool = True
    """As `covey agent --share-readings`. Simulated owners allow any upload."""
    dropout: Share = 0.0
    """The chance that a device loses its link for ten minutes as it begins a round."""
    churn: Share = 0.0
    """The share that leaves for good each day. A new device enrols with the same data."""
    drift: Annotated[float, Meta(ge=0, le=1e6)] = 0.0
    """Each channel's offset grows at a rate drawn with this spread, in standard deviations a
    day."""
    fault: Literal["none", "flip_labels", "flip_signs", "scale"] = "none"
    """`flip_labels` makes each class the next, or mirrors a number. `flip_signs` negates updates,
    and `scale` multiplies them by 100."""
    tags: Annotated[dict[Name, Name], Meta(max_length=16)] = {}
    """As `covey agent --tag` gives."""


class Group(Conditions, frozen=True, kw_only=True):
    """The conditions of a share of the fleet, or of the devices that match some patterns."""

    share: Annotated[float, Meta(gt=0, le=1)] | None = None
    devices: tuple[str, ...] = ()


@dataclass(frozen=True)
class Scenario:
    """The fleet's usual conditions, and the groups of devices that have others."""

    usual: Conditions = Conditions()  # noqa: RUF009 (It is frozen.)
    groups: tuple[Group, ...] = ()
    whole_fleet: bool = True
    """If not, a group may name devices that are absent."""

    def lenient(self) -> "Scenario":
        """The same scenario, for only a part of the fleet."""
        return Scenario(self.usual, self.groups, whole_fleet=not self.groups)

    def check(self, job: Job) -> None:
        if job.model.backbone and any(each.drift for each in (self.usual, *self.groups)):
            raise InputError("the scenario has drift, which is not for images", "Remove it.")
        faults = {each.fault for each in (self.usual, *self.groups)}
        if "flip_labels" in faults and Trait.LABELS not in task_of(job).gives:
            raise InputError(
                f'the scenario flips labels, but the task "{job.model.task}" trains on none',
                'Use fault = "flip_signs" or "scale".',
            )

    def assign(self, names: Sequence[str], seed: int) -> list[Conditions]:
        """Each device's conditions: of the first group that names it, or else that draws it."""
        assigned = [self.usual] * len(names)
        free = list(range(len(names)))
        random.Random(f"{seed} groups").shuffle(free)
        shared = 0.0
        for group in sorted(self.groups, key=lambda each: not each.devices):
            if group.share is None:
                if self.whole_fleet:
                    _check_patterns(group.devices, names)
                members = {index for index in free if _matches(names[index], group.devices)}
            else:  # Rounded as a running total, so that shares that add up to 1 leave nobody out.
                before, shared = shared, shared + group.share
                members = set(free[: round(shared * len(names)) - round(before * len(names))])
                if self.whole_fleet and not members:
                    raise InputError(
                        f"a group's share of {group.share:g} is none of {len(names):,} devices",
                        "Raise the share, or --devices.",
                    )
            free = [index for index in free if index not in members]
            for index in members:
                assigned[index] = group
        return assigned


def _matches(name: str, patterns: Sequence[str]) -> bool:
    return any(name == each or fnmatch.fnmatchcase(name, each) for each in patterns)


def _check_patterns(patterns: Sequence[str], names: Sequence[str]) -> None:
    for pattern in patterns:
        if not any(_matches(name, [pattern]) for name in names):
            raise InputError(
                f'the scenario names "{pattern}", which matches no device',
                f"The devices have names such as {', '.join(names[:3])}.",
            )


def split_settings(settings: Iterable[str]) -> tuple[list[str], list[str]]:
    """The `--set` words that are the job's, and those that are the scenario's."""
    words = [each.strip() for each in settings]
    own = [each.removeprefix(SETTING_PREFIX) for each in words if each.startswith(SETTING_PREFIX)]
    return [each for each in words if not each.startswith(SETTING_PREFIX)], own


def load_scenario(given: Path | Mapping[str, Any] | None, settings: Iterable[str] = ()) -> Scenario:
    source = str(given) if isinstance(given, Path) else "the scenario"
    table = read_table(given, "scenario") if isinstance(given, Path) else given or {}
    table = with_settings(table, settings)
    groups = table.pop("group", [])
    groups = [groups] if isinstance(groups, Mapping) else groups
    if not isinstance(groups, list) or not all(isinstance(each, Mapping) for each in groups):
        raise InputError(f"{source}: group is not a table", "Begin each group with [[group]].")
    if len(groups) > _MAX_GROUPS:
        raise InputError(f"{source} has {len(groups):,} groups", f"Keep to {_MAX_GROUPS}.")
    usual = _parsed(table, Conditions, source)
    parsed = [
        _parsed({**table, **g}, Group, f"{source}, group {n}") for n, g in enumerate(groups, 1)
    ]
    for number, group in enumerate(parsed, 1):
        if (group.share is None) == (not group.devices):
            raise InputError(
                f"{source}, group {number} needs either share or devices",
                'Write share = 0.2, or devices = ["pump-*"].',
            )
    if (total := sum(each.share or 0 for each in parsed)) > 1 + 1e-9:
        raise InputError(
            f"{source}: the groups' shares add up to {total:g}",
            "A device is in one group at most, so keep the sum to 1.",
        )
    return Scenario(usual, tuple(parsed))


def _parsed(given: Mapping[str, Any], kind: Any, source: str) -> Any:
    table = dict(given)
    if isinstance(table.get("devices"), str):
        table["devices"] = [table["devices"]]
    if isinstance(table.get("work_seconds"), int | float | str):
        table["work_seconds"] = [table["work_seconds"]] * 2
    if isinstance(table.get("link"), str):
        link = LINKS[_choice(table["link"], list(LINKS), "link", source)]
        table["link"] = msgspec.structs.asdict(link)
    if isinstance(table.get("fault"), str):
        table["fault"] = _choice(table["fault"], ["none", *FAULTS], "fault", source)
    try:
        return msgspec.convert(table, kind, strict=False)
    except msgspec.ValidationError as error:
        cause, _, place = str(error).partition(" - at `$.")
    if unknown := re.search(r"unknown field `(.*)`", cause, re.DOTALL):
        keys = (LinkProfile if place else kind).__struct_fields__
        raise InputError(
            f'{source} has an unknown key "{unknown[1]}"',
            f"The keys there are: {', '.join(keys)}.{did_you_mean(unknown[1], keys)}",
        )
    raise InputError(
        f"{source}: {place.rstrip('`')}: {cause.replace('`', '').lower()}",
        "See docs/job-file.md for each key.",
    )


def _choice(text: str, choices: list[str], key: str, source: str) -> str:
    def letters(word: str) -> str:
        return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", word).casefold())

    for choice in choices:
        if letters(choice) == letters(text):
            return choice
    raise InputError(
        f'{source}: {key} = "{text:.80}" is not a choice',
        f"Choose one of: {', '.join(choices)}.{did_you_mean(text, choices)}",
    )
