"""The console's routes: its page, the JSON API, the metrics and the health checks.

A route that is not `async` runs on a worker thread, so none holds up another.
"""

import hashlib
import time
import typing
from pathlib import Path

import msgspec
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp

from aggregator.audit import read_audit
from aggregator.console import metrics, search
from aggregator.console.guard import Guard, refusal
from aggregator.console.process import read_heartbeat, read_token
from aggregator.console.readings import Reading
from aggregator.controls import Change
from aggregator.jobs.journal import RoundStatus, read_rounds
from aggregator.monitoring.lineage import read_lineage, read_model
from aggregator.monitoring.status import read_status
from aggregator.monitoring.tokens import read_tokens
from aggregator.remote import send, snapshot
from covey.errors import CoveyError, InputError

OPERATIONS = {kind.__struct_config__.tag: kind for kind in typing.get_args(Change)}
_LARGEST_BODY = 4096
_JSON = "application/json"
_STATIC = Path(__file__).with_name("static")
# Stated here, as a machine's own table may call a script plain text, which no browser would run.
_TYPES = {".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}


class _Api:
    def __init__(self, folder: Path, heartbeat: int) -> None:
        self._folder, self._heartbeat = folder, heartbeat
        self._status = Reading(folder, lambda records: read_status(records, running=True))
        self._lineage = Reading(folder, read_lineage)
        self._rounds = Reading(folder, read_rounds)
        self._audit = Reading(folder, read_audit)

    def status(self, request: Request) -> Response:
        status, wanted = self._status.get(), dict(request.query_params)
        if wanted == {"devices": "false"}:
            status = msgspec.structs.replace(status, devices=[])
        elif wanted not in ({}, {"devices": "true"}):
            raise InputError("the query can't be used", "It takes only devices=false.")
        return _document(request, status)

    def devices(self, request: Request) -> Response:
        query = search.parse_query(request.query_params)
        return _document(request, search.find(self._status.get().devices, query))

    def releases(self, request: Request) -> Response:
        return _document(request, {"releases": self._lineage.get()})

    def rounds(self, request: Request) -> Response:
        return _document(request, {"rounds": list(map(RoundStatus.of, self._rounds.get()))})

    def audit(self, request: Request) -> Response:
        return _document(request, {"audit": self._audit.get()})

    def tokens(self, request: Request) -> Response:
        with snapshot(self._folder) as records:
            return _document(request, {"tokens": read_tokens(records, time.time())})

    def model(self, request: Request) -> Response:
        number = request.path_params["number"]
        if not (number.isdecimal() and len(number) < 16):
            return refusal(404, "that is not a release's number", "/api/releases lists them.")
        try:
            with snapshot(self._folder) as records:
                model = read_model(records, int(number))
        except InputError as error:
            return refusal(404, error.cause, error.fix)
        name = f'attachment; filename="release-{int(number)}.onnx"'
        return Response(model, 200, {"Content-Disposition": name}, "application/octet-stream")

    async def operate(self, request: Request) -> Response:
        kind, body = OPERATIONS[request.scope["path"].removeprefix("/api/")], b""
        async for part in request.stream():
            if len(body := body + part) > _LARGEST_BODY:
                return refusal(413, "the request is too large", f"Send {_LARGEST_BODY} B at most.")
        try:
            control = msgspec.json.decode(body or b"{}", type=kind)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            fields = ", ".join(kind.__struct_encode_fields__) or "no fields"
            raise InputError(
                f"the request can't be used: {error}", f"Send a JSON object. It takes {fields}."
            ) from None
        caller = request.client.host if request.client else "an unknown address"
        return await run_in_threadpool(self._send, control, f"{caller}, on the console")

    def _send(self, control: Change, by: str) -> Response:
        try:
            reply = send(self._folder, control, by)
        except InputError as error:
            return refusal(409, error.cause, error.fix)
        finally:
            for reading in (self._status, self._lineage, self._audit):
                reading.forget()
        return Response(
            msgspec.json.encode({"result": reply.text, **reply.facts}), media_type=_JSON
        )

    def metrics(self, request: Request) -> Response:
        parts = self._status.get(), self._lineage.get(), self._rounds.get()
        text = metrics.FleetCollector(*parts, read_heartbeat(self._heartbeat)).exposition()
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


def routes(api: _Api) -> list[Route]:
    return [
        Route("/api/status", api.status),
        Route("/api/devices", api.devices),
        Route("/api/rounds", api.rounds),
        Route("/api/releases", api.releases),
        Route("/api/releases/{number}/model.onnx", api.model),
        Route("/api/audit", api.audit),
        Route("/api/tokens", api.tokens),
        *(Route(f"/api/{name}", api.operate, methods=["POST"]) for name in OPERATIONS),
        Route("/metrics", api.metrics),
        Route("/healthz", api.health),
        Route("/readyz", api.health),
    ]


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
        *routes(api),
    ]
    app = Starlette(
        routes=pages, exception_handlers={CoveyError: _explain, HTTPException: _explain}
    )
    return Guard(app, read_token(folder), bound_to, page)
