"""Writes a drafted job as TOML, each key under its description and the reason for its value."""

import textwrap
from typing import Any

import tomlkit
from msgspec import inspect
from tomlkit.items import Item, Table

from covey.drafting.draft import Draft
from covey.job import Job

_WIDTH = 100
_SHOWN_UNSET = {"data": ("stride", "held_out"), "train": ("rounds", "method")}
"""Keys worth knowing of, written as comments with their defaults."""


def render(draft: Draft) -> str:
    """The text of the job file."""
    document = tomlkit.document()
    _add_comment(document, "Written by `covey init`. Every key that is not here has a default.")
    document["name"] = draft.job.name
    for section, kind in _fields(inspect.type_info(Job)).items():
        if isinstance(draft.table.get(section), dict):
            document[section] = _section(draft, section, kind)
    return tomlkit.dumps(document)


def _section(draft: Draft, section: str, kind: inspect.Type) -> Table:
    table = tomlkit.table()
    for key, field in _fields(kind).items():
        about = (getattr(field, "extra_json_schema", None) or {}).get("description", "")
        reason = draft.reasons.get(f"{section}.{key}", "")
        value = getattr(getattr(draft.job, section), key)
        if key in draft.table[section]:
            _add_comment(table, f"{about} {reason}")
            table[key] = _item(key, value)
        elif key in _SHOWN_UNSET.get(section, ()) and not (key == "stride" and draft.job.data.size):
            _add_comment(table, about)
            _add_comment(
                table, tomlkit.dumps({key: draft.job.data.step if value is None else value})
            )
        else:
            _add_comment(table, reason)
    return table


def _fields(kind: inspect.Type) -> dict[str, inspect.Type]:
    kind = kind.type if isinstance(kind, inspect.Metadata) else kind
    fields = kind.fields if isinstance(kind, inspect.StructType) else ()
    return {field.name: field.type for field in fields}


def _add_comment(parent: tomlkit.TOMLDocument | Table, text: str) -> None:
    plain = "".join(letter if letter.isprintable() else " " for letter in text)
    for line in textwrap.wrap(plain, _WIDTH - 2):
        parent.add(tomlkit.comment(line))


def _item(key: str, value: Any) -> Item:
    """The value on its key's line, or a long list with one entry to a line."""
    if isinstance(value, dict):
        inline = tomlkit.inline_table()
        inline.update(value)
        return inline
    if isinstance(value, tuple):
        array = tomlkit.array()
        array.extend(value)
        return array.multiline(len(f"{key} = {array.as_string()}") > _WIDTH)
    return tomlkit.item(value)
