"""The API as one table, from which come its routes, its OpenAPI document and docs/api.md."""

import ast
import inspect
import itertools
import textwrap
import typing
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct

from aggregator.audit import AuditEntry
from aggregator.console import uploads
from aggregator.console.process import AggregatorHealth
from aggregator.console.search import DeviceSearch, Page
from aggregator.controls import Change
from aggregator.inquiries import Statistics, StatsQuestion
from aggregator.jobs.journal import RoundStatus
from aggregator.monitoring.jobs import Jobs
from aggregator.monitoring.lineage import Lineage
from aggregator.monitoring.status import Status
from aggregator.monitoring.tokens import TokenStatus
from aggregator.tokens import IssuedToken, TokenTerms
from covey.version import VERSION

OPERATIONS = {kind.__struct_config__.tag: kind for kind in typing.get_args(Change)}
ERRORS = {
    400: "The query or the body can't be used.",
    401: "The token is missing or wrong.",
    403: "A viewer may not do that; or the request is from another site, or for a foreign host.",
    404: "There is no such route, or release to download.",
    409: "The aggregator refused.",
    413: "The body is too large: over 4 KiB, unless it is a file.",
    503: "The aggregator has not answered in 30 s, and will carry the request out when it can; "
    "or its state can't be read, or no device answered.",
}
_REFERENCE = "#/components/schemas/{name}"


class RoundList(Struct):
    """The newest 1,000 rounds, and before those every hundredth. The oldest comes first."""

    rounds: list[RoundStatus]


class Releases(Struct):
    """Releases and rejected candidates, oldest first."""

    releases: list[Lineage]


class Audit(Struct):
    """The last 1,000 changes, and beside them as many refusals and queries. Oldest first."""

    audit: list[AuditEntry]


class Tokens(Struct):
    """The join tokens, with no secret."""

    tokens: list[TokenStatus]


class Done(Struct):
    """It comes once the change is on disk, with any further fields of the command's `--json`."""

    result: str


class Refusal(Struct):
    """The body of an error."""

    error: str
    fix: str


class ApiRoute(NamedTuple):
    """`gives` and `takes` are types of JSON, or else media types."""

    method: str
    path: str
    handler: str
    about: str
    gives: type | str
    query: tuple[str, ...] = ()
    takes: type | str | None = None


def _summary(kind: type) -> str:
    return (kind.__doc__ or "").partition("\n")[0]


_JOB, _FILE = ("job",), "application/octet-stream"
ROUTES = (
    ApiRoute(
        "GET", "/api/status", "status", "`devices=false` leaves out the devices.", Status,
        ("job", "devices"),
    ),
    ApiRoute(
        "GET", "/api/devices", "devices", "Search the devices.", Page,
        DeviceSearch.__struct_fields__,
    ),
    ApiRoute("GET", "/api/rounds", "rounds", "A job's rounds.", RoundList, _JOB),
    ApiRoute("GET", "/api/releases", "releases", "A job's releases.", Releases, _JOB),
    ApiRoute("GET", "/api/releases/{number}/model.onnx", "model", "A release's file.", _FILE, _JOB),
    ApiRoute("GET", "/api/jobs", "jobs", "The jobs, with their settings and history.", Jobs),
    ApiRoute("GET", "/api/audit", "audit", "The audit log.", Audit),
    ApiRoute("GET", "/api/tokens", "tokens", "The join tokens.", Tokens),
    ApiRoute("POST", "/api/tokens", "issue", _summary(TokenTerms), IssuedToken, (), TokenTerms),
    ApiRoute("POST", "/api/stats", "stats", _summary(StatsQuestion), Statistics, (), StatsQuestion),
    *(
        ApiRoute("POST", f"/api/{name}", "operate", _summary(kind), Done, (), kind)
        for name, kind in OPERATIONS.items()
    ),
    *(
        ApiRoute("POST", f"/api/{key}", "upload", x.about, Done, x.query, _FILE if x.file else None)
        for key, x in uploads.OPERATIONS.items()
    ),
    ApiRoute("GET", "/api/openapi.json", "openapi", "This API, in OpenAPI 3.1.", dict),
    ApiRoute("GET", "/metrics", "metrics", "For Prometheus.", "text/plain", _JOB),
    ApiRoute("GET", "/healthz", "health", "503 unless it is `alive`.", AggregatorHealth),
    ApiRoute("GET", "/readyz", "health", "503 unless it is `connected`.", AggregatorHealth),
)  # fmt: skip


def field_notes(kind: type) -> dict[str, str]:
    """The docstring of each field that has one."""
    notes = {}
    for each in (x for x in kind.__mro__[::-1] if not x.__module__.startswith(("msgspec", "bui"))):
        body = ast.parse(textwrap.dedent(inspect.getsource(each))).body[0].body  # type: ignore[attr-defined]
        for field, after in itertools.pairwise(body):
            if isinstance(field, ast.AnnAssign) and isinstance(after, ast.Expr):
                notes[ast.unparse(field.target)] = " ".join(ast.literal_eval(after.value).split())
    return notes


def records_in(kind: Any) -> list[type[Struct]]:
    """The type if it is a record, and those within it."""
    if not (inspect.isclass(kind) and issubclass(kind, Struct)):
        return [each for inner in typing.get_args(kind) for each in records_in(inner)]
    return [kind, *(x for field in msgspec.structs.fields(kind) for x in records_in(field.type))]


def openapi() -> dict[str, Any]:
    bodies = [x for route in ROUTES for x in (route.gives, route.takes) if inspect.isclass(x)]
    kinds = [*dict.fromkeys([Refusal, DeviceSearch, *bodies])]
    references, schemas = msgspec.json.schema_components(kinds, ref_template=_REFERENCE)
    for record in {each for kind in kinds for each in records_in(kind)}:
        schema, notes = schemas[record.__name__], field_notes(record)
        for field in (x for x in msgspec.structs.fields(record) if x.name in notes):
            schema["properties"][field.encode_name]["description"] = notes[field.name]
        if record in OPERATIONS.values():  # Its route names it.
            del schema["properties"]["type"]
            schema["required"].remove("type")

    def content(kind: type | str) -> dict[str, Any]:
        if isinstance(kind, str):
            return {"content": {kind: {}}}
        return {"content": {"application/json": {"schema": references[kinds.index(kind)]}}}

    paths: dict[str, dict[str, Any]] = {}
    for route in ROUTES:
        typed = schemas["DeviceSearch"]["properties"] if route.gives is Page else {}
        parameters = [
            {"name": name, "in": "query", "schema": typed.get(name, {"type": "string"})}
            for name in route.query
        ]
        if "{number}" in route.path:
            number = {"name": "number", "in": "path", "required": True}
            parameters.append(number | {"schema": {"type": "integer"}})
        paths.setdefault(route.path, {})[route.method.lower()] = {
            "operationId": f"{route.method.lower()}_{route.path.rpartition('/')[2].split('.')[0]}",
            "summary": route.about,
            "parameters": parameters,
            **({"requestBody": content(route.takes)} if route.takes else {}),
            "responses": {
                "200": {"description": "Done.", **content(route.gives)},
                **{
                    str(status): {"description": text, **content(Refusal)}
                    for status, text in ERRORS.items()
                    if route.path.startswith("/api/")
                },
            },
        }
    return {
        "openapi": "3.1.0",
        "info": {"title": "Covey", "version": VERSION},
        "paths": paths,
        "security": [{"token": []}],
        "components": {
            "schemas": schemas,
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }
