"""api.md, from the table of routes."""

import inspect

from aggregator.console.routes import ERRORS, ROUTES, Refusal, records_in
from aggregator.console.search import DeviceSearch, Page
from docs.references.records import WRITTEN, link, section, table

OPENING = """\
# The JSON API

[The console](operating.md#the-console) serves it, and [`covey.Client`](python.md#predict-and-steer)
calls it. Send a token as `Authorization: Bearer`. The header `Covey-Role` of an answer says
`operator`, or `viewer`, which can't POST. A document is about a second old at most, and has an
`ETag`. Times are ISO 8601 in UTC, sizes are bytes, and what is unknown is `null`. Later versions
may add fields.
"""
_BODIES = [x for route in ROUTES for x in (route.gives, route.takes) if inspect.isclass(x)]
RECORDS = {each: None for kind in (*_BODIES, DeviceSearch, Refusal) for each in records_in(kind)}


def _kind(kind: type | str | None) -> str:
    return link(kind) if kind in RECORDS else "A file" if isinstance(kind, str) else ""


def reference() -> str:
    routes = [
        (
            f"`{each.method} {each.path}`",
            each.about,
            link(DeviceSearch) if each.gives is Page else ", ".join(f"`{x}`" for x in each.query),
            _kind(each.takes),
            _kind(each.gives),
        )
        for each in ROUTES
    ]
    return "\n".join(
        [
            OPENING,
            WRITTEN,
            table(("Route", "Does", "Query", "Takes", "Gives"), routes),
            f"## Errors\n\nThe body is a {link(Refusal)}.\n",
            table(("Status", "Meaning"), ((str(code), text) for code, text in ERRORS.items())),
            "## Documents\n",
            *map(section, RECORDS),
        ]
    )
