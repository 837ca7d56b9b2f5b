"""What every section of the job file has in common."""

import functools
from typing import Any, TypeVar

import msgspec


class Section(
    msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, omit_defaults=True
):
    """A table of the job file. Each key carries its own description and bounds in `Meta`.

    A rule across keys goes in `__post_init__`, and raises `InputError`.
    """


S = TypeVar("S", bound=Section)
_fields_of = functools.cache(msgspec.structs.fields)


def in_full(section: Section) -> dict[str, Any]:
    """With every default written out, so that what is stored outlives a change of default."""
    fields = msgspec.structs.asdict(section)
    return {k: in_full(v) if isinstance(v, Section) else v for k, v in fields.items()}


def canonical(section: S) -> S:
    """Equal settings encode alike, with no default among them, however they were read."""
    values = {f.name: (getattr(section, f.name), f.default) for f in _fields_of(type(section))}
    given = {key: value for key, (value, default) in values.items() if value != default}
    return type(section)(
        **{k: canonical(v) if isinstance(v, Section) else v for k, v in given.items()}
    )
