"""Records, and other parts that several references share."""

import inspect

import msgspec

from aggregator.console.routes import field_notes, records_in

WRITTEN = "This page is written by `make references`.\n"


def table(head: tuple[str, ...], rows) -> str:
    cells = [head, ("---",) * len(head), *([x.replace("|", r"\|") for x in row] for row in rows)]
    return "".join(f"| {' | '.join(row)} |\n" for row in cells)


def about(thing: object) -> str:
    return " ".join((inspect.getdoc(thing) or "").split())


def link(kind: type, page: str = "") -> str:
    return f"[{kind.__name__}]({page}#{kind.__name__.lower()})"


def section(kind: type, page_of=lambda kind: "") -> str:
    """Its fields. `page_of` says where another record is described."""
    notes, plain, rows = field_notes(kind), [], []
    for field in msgspec.structs.fields(kind):
        inner = [link(each, page_of(each)) + "." for each in records_in(field.type)[:1]]
        if said := " ".join([*inner, notes.get(field.name, "")]).strip():
            rows.append(f"- `{field.encode_name}`: {said}\n")
        else:
            plain.append(f"`{field.encode_name}`")
    listed = f"- {', '.join(plain)}\n" if plain else ""
    return f"### {kind.__name__}\n\n{about(kind)}\n\n{listed}{''.join(rows)}"
