"""python-reference.md, from the docstrings of the Python API."""

import inspect

import covey
from aggregator.console.routes import field_notes, records_in
from docs.references import api
from docs.references.records import WRITTEN, about, link, section
from simulations.report.records import SimulationReport
from simulations.studies.sweep import Ranking

OPENING = """\
# The Python reference

These names, and [`covey.layers`](zoo.md#layers), are the whole API. All else in Covey's packages
is private. [Python](python.md) has examples.
"""
_RESULTS = {
    each: None
    for kind in (SimulationReport, Ranking)
    for each in records_in(kind)
    if each not in api.RECORDS
}


def _page_of(kind: type) -> str:
    return "api.md" if kind in api.RECORDS else ""


def call(name: str, function, skip: int = 0) -> str:
    """As it is typed, with no annotations."""
    given = [*inspect.signature(function).parameters.values()][skip:]
    return f"`{name}{inspect.Signature([each.replace(annotation=each.empty) for each in given])}`"


def _described(function) -> str:
    given = records_in(inspect.signature(function).return_annotation)[:1]
    gives = [f"Gives {link(each, _page_of(each))}." for each in given]
    return " ".join([about(function), *gives]).strip()


def _members(kind: type) -> list[str]:
    notes = {} if issubclass(kind, Exception) else field_notes(kind)
    rows = [(f"`{name}`", notes.get(name, "")) for name in inspect.get_annotations(kind)]
    for name, member in vars(kind).items():
        if name[0] != "_" and inspect.isfunction(member):
            rows.append((call(name, member, 1), _described(member)))
        elif name[0] != "_" and isinstance(member, property) and member.__doc__:
            rows.append((f"`{name}`", about(member)))
    return [f"- {name}{': ' * bool(said)}{said}\n" for name, said in rows]


def _entry(name: str) -> str:
    thing, title = getattr(covey, name), f"## covey.{name}\n\n"
    if not inspect.isclass(thing):
        return f"{title}{call(name, thing)}\n\n{_described(thing)}\n"
    if issubclass(thing, Exception):
        return f"{title}{about(thing)}\n"
    return f"{title}{call(name, thing)}\n\n{about(thing)}\n\n{''.join(_members(thing))}"


def reference() -> str:
    entries = [_entry(name) for name in covey.__all__ if name != "layers"]
    results = [section(each, _page_of) for each in _RESULTS]
    return "\n".join([OPENING, WRITTEN, *entries, "## Results\n", *results])
