"""The console's routes: its page, the JSON API, the metrics and the health checks.

A route that is not `async` runs on a worker thread, so none holds up another.
"""

import hashlib
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp

from aggregator.audit import read_audit
from aggregator.console import metrics, search, uploads
from aggregator.console.guard import Guard, refusal
from aggregator.console.process import read_heartbeat, read_token
from aggregator.console.readings import Reading
from aggregator.console.routes import OPERATIONS, ROUTES, openapi
from aggregator.controls import Reply
from aggregator.fleet.job_list import records_of
from aggregator.inquiries import StatsQuestion, ask_stats
from aggregator.jobs.journal import RoundStatus, read_rounds
from aggregator.monitoring.jobs import read_job_list
from aggregator.monitoring.lineage import read_lineage, read_model
from aggregator.monitoring.status import read_status
from aggregator.monitoring.tokens import read_tokens
from aggregator.remote import send, snapshot
from aggregator.tokens import TokenTerms, issue_token
from covey.errors import CoveyError, InputError
from covey.state.records import Records

_LARGEST_BODY = 4096
_JSON = "application/json"
_STATIC = Path(__file__).with_name("static")
# Stated here, as a machine's own table may call a script plain text, which no browser would run.
_TYPES = {".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}


_READERS: dict[str, Callable[[str | None, Records], Any]] = {
    "status": lambda job, records: read_status(records, running=True, job=job),
    "releases": lambda job, records: read_lineage(records_of(records, job)),
    "rounds": lambda job, records: read_rounds(records_of(records, job)),
    "jobs": lambda _, records: read_job_list(records),
    "audit": lambda _, records: read_audit(records),
}


def _job_in(request: Request) -> str | None:
    return request.query_params.get("job")


def _caller(request: Request) -> str:
    return f"{request.client.host if request.client else 'an unknown address'}, on the console"


async def _body(request: Request, most: int) -> bytes | None:
    """None if it is larger."""
    body = bytearray()
    async for part in request.stream():
        body += part
        if len(body) > most:
            return None
    return bytes(body)


def _too_large(most: int) -> Response:
    return refusal(413, "the request is too large", f"Send {most:,} B at most.")


class _Api:
    def __init__(self, folder: Path, heartbeat: int) -> None:
        self._folder, self._heartbeat = folder, heartbeat
        self._readings: dict[tuple[str, str | None], Reading[Any]] = {}

    def _read(self, kind: str, job: str | None = None) -> Any:
        """A name that is no job's raises an error, so it is never kept."""
        reading = self._readings.get((kind, job)) or Reading(
            self._folder, partial(_READERS[kind], job)
        )
        document = reading.get()
        self._readings[kind, job] = reading
        return document

    def status(self, request: Request) -> Response:
        wanted = dict(request.query_params)
        status = self._read("status", wanted.pop("job", None))
        if wanted == {"devices": "false"}:
            status = msgspec.structs.replace(status, devices=[])
        elif wanted not in ({}, {"devices": "true"}):
            raise InputError("the query can't be used", "It takes only job, and devices=false.")
        return _document(request, status)

    def devices(self, request: Request) -> Response:
        query = search.parse_query(request.query_params)
        return _document(request, search.find(self._read("status", query.job).devices, query))

    def releases(self, request: Request) -> Response:
        return _document(request, {"releases": self._read("releases", _job_in(request))})

    def rounds(self, request: Request) -> Response:
        rounds = self._read("rounds", _job_in(request))
        return _document(request, {"rounds": list(map(RoundStatus.of, rounds))})

    def jobs(self, request: Request) -> Response:
        return _document(request, self._read("jobs"))

    def audit(self, request: Request) -> Response:
        return _document(request, {"audit": self._read("audit")})

    def tokens(self, request: Request) -> Response:
        with snapshot(self._folder) as records:
            return _document(request, {"tokens": read_tokens(records, time.time())})

    def model(self, request: Request) -> Response:
        number = request.path_params["number"]
        if not (number.isdecimal() and len(number) < 16):
            return refusal(404, "that is not a release's number", "/api/releases lists them.")
        try:
            with snapshot(self._folder) as records:
                model = read_model(records_of(records, _job_in(request)), int(number))
        except InputError as error:
            return refusal(404, error.cause, error.fix)
        name = f'attachment; filename="release-{int(number)}.onnx"'
        return Response(model, 200, {"Content-Disposition": name}, "application/octet-stream")

    def openapi(self, request: Request) -> Response:
        return _document(request, openapi())

    async def operate(self, request: Request) -> Response:
        kind = OPERATIONS[request.scope["path"].removeprefix("/api/")]
        return await self._with_body(request, kind, send)

    async def issue(self, request: Request) -> Response:
        return await self._with_body(request, TokenTerms, issue_token)

    async def stats(self, request: Request) -> Response:
        return await self._with_body(request, StatsQuestion, ask_stats)

    async def _with_body(
        self, request: Request, kind: Any, ask: Callable[[Path, Any, str], object]
    ) -> Response:
        if (body := await _body(request, _LARGEST_BODY)) is None:
            return _too_large(_LARGEST_BODY)
        try:
            asked = msgspec.json.decode(body or b"{}", type=kind)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            fields = ", ".join(kind.__struct_encode_fields__) or "no fields"
            raise InputError(
                f"the request can't be used: {error}", f"Send a JSON object. It takes {fields}."
            ) from None
        return await self._reply(partial(ask, self._folder, asked, _caller(request)))

    async def upload(self, request: Request) -> Response:
        """The body is the operator's file."""
        name = request.scope["path"].removeprefix("/api/")
        if (body := await _body(request, uploads.OPERATIONS[name].largest)) is None:
            return _too_large(uploads.OPERATIONS[name].largest)
        query, caller = dict(request.query_params), _caller(request)
        return await self._reply(
            partial(uploads.carry_out, name, self._folder, body, query, caller)
        )

    async def _reply(self, ask: Callable[[], object]) -> Response:
        def run() -> Response:
            try:
                reply = ask()
            except InputError as error:
                return refusal(409, error.cause, error.fix)
            finally:
                for reading in [*self._readings.values()]:
                    reading.forget()
            document = {"result": reply.text, **reply.facts} if isinstance(reply, Reply) else reply
            return Response(msgspec.json.encode(document), media_type=_JSON)

        return await run_in_threadpool(run)

    def metrics(self, request: Request) -> Response:
        status, lineage, rounds = (
            self._read(x, _job_in(request)) for x in ("status", "releases", "rounds")
        )
        text = metrics.FleetCollector(
            status, lineage, rounds, read_heartbeat(self._heartbeat)
        ).exposition()
        return Response(text, media_type=metrics.CONTENT_TYPE)

    async def health(self, request: Request) -> Response:
        health = read_heartbeat(self._heartbeat)
        well = health.connected if request.scope["path"] == "/readyz" else health.alive
        return Response(msgspec.json.encode(health), 200 if well else 503, media_type=_JSON)


def _document(request: Request, document: object) -> Response:
    """A page asks each second, and mostly hears that nothing has changed."""
    body = msgspec.json.encode(document)
    tag = {"ETag": f'"{hashlib.sha256(body).hexdigest()[:32]}"'}
    if request.headers.get("if-none-match") == tag["ETag"]:
        return Response(None, 304, tag)
    return Response(body, 200, tag, _JSON)


async def _explain(request: Request, error: Exception) -> Response:
    if isinstance(error, CoveyError):
        return refusal(400 if isinstance(error, InputError) else 503, error.cause, error.fix)
    assert isinstance(error, HTTPException)
    answer = refusal(error.status_code, error.detail.lower(), "docs/api.md lists the routes.")
    answer.headers.update(error.headers or {})
    return answer


def make_app(folder: Path, heartbeat: int, bound_to: str) -> ASGIApp:
    api, page = _Api(folder, heartbeat), (_STATIC / "index.html").read_bytes()
    files = {path.name: path for path in _STATIC.iterdir() if path.suffix in _TYPES}

    async def index(request: Request) -> Response:
        return HTMLResponse(page)

    async def static(request: Request) -> Response:
        if (path := files.get(request.path_params["name"])) is None:
            raise HTTPException(404)
        return Response(path.read_bytes(), media_type=_TYPES[path.suffix])

    pages = [
        Route("/", index),
        Route("/static/{name}", static),
        *(Route(x.path, getattr(api, x.handler), methods=[x.method]) for x in ROUTES),
    ]
    app = Starlette(
        routes=pages, exception_handlers={CoveyError: _explain, HTTPException: _explain}
    )
    return Guard(app, read_token(folder), bound_to, page)
