"""Who may do what. Every request passes through here.

- Every caller needs the token, as other users share this machine. Only the metrics and the health
  checks answer without it, and only to this machine. The page's own files hold no data.
- The operator's token may do anything, and the viewer's may only read.
- The token travels in a header and never in a cookie, so another site's page can't borrow it.
  Requests that a browser marks as another site's are refused all the same.
- A page that points its own name at 127.0.0.1 (DNS rebinding) arrives under that name, and so is
  not local. Nor is a request that a proxy on this machine says it has forwarded.
"""

import hmac
from urllib.parse import urlsplit

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from aggregator.console.process import TOKEN_FILE, viewer_token
from covey.wire.endpoint import is_loopback

_OPEN = "/metrics", "/healthz", "/readyz"
_FORWARDED = "forwarded", "x-forwarded-for", "x-forwarded-host", "x-real-ip"
_HEADERS = {
    # With trusted types and no policy, the browser itself refuses to take any string as HTML.
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "img-src 'self'; connect-src 'self'; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


def refusal(status: int, error: str, fix: str) -> Response:
    return JSONResponse({"error": error, "fix": fix}, status)


class Guard:
    """`page` is what a browser with no token gets: it holds no data, and asks for the token."""

    def __init__(self, app: ASGIApp, token: str, bound_to: str, page: bytes) -> None:
        self._app, self._page = app, page
        self._tokens = {"operator": token.encode(), "viewer": viewer_token(token).encode()}
        self._loopback_only = is_loopback(bound_to)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope)
        role = self._role(request.headers.get("authorization", ""))

        async def send_guarded(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(
                    _HEADERS | ({"Covey-Role": role} if role else {})
                )
            await send(message)

        answer = self._objection(request, role) or self._app
        await answer(scope, receive, send_guarded)

    def _role(self, authorization: str) -> str:
        scheme, _, given = authorization.partition(" ")
        tokens = self._tokens.items() if scheme.lower() == "bearer" else ()
        return "".join(k for k, v in tokens if hmac.compare_digest(given.strip().encode(), v))

    def _objection(self, request: Request, role: str) -> Response | None:
        headers, path = request.headers, request.scope["path"]
        host, reading = headers.get("host", ""), request.method in ("GET", "HEAD")
        forwarded = any(name in headers for name in _FORWARDED)
        local_name = is_loopback(_host_name(host))
        if self._loopback_only and not local_name and not forwarded:
            return refusal(
                403,
                "the console does not answer to that host name",
                "Use 127.0.0.1 or localhost. A proxy must send X-Forwarded-For.",
            )
        following_a_link = reading and path == "/"
        if not following_a_link and (
            headers.get("sec-fetch-site", "none") not in ("none", "same-origin")
            or headers.get("origin", f"//{host}").partition("//")[2] != host
        ):
            return refusal(
                403,
                "the request comes from another site",
                "Use the console's own page. A proxy must pass the Host header on.",
            )
        if role == "viewer" and not reading:
            return refusal(403, "a viewer's token can't make changes", "Ask an operator.")
        if role:
            return None
        given = headers.get("authorization", "").partition(" ")[2]
        nearby = request.client is not None and is_loopback(request.client.host)
        local = nearby and local_name and not forwarded
        if reading and ((local and path in _OPEN) or path.startswith("/static/")):
            return None
        denial = refusal(
            401,
            "that is not the console's token" if given else "this needs the console's token",
            f'Send "Authorization: Bearer TOKEN". It is in {TOKEN_FILE}, in the state folder.',
        )
        denial = HTMLResponse(self._page, 401) if following_a_link else denial
        denial.headers["WWW-Authenticate"] = "Bearer"
        return denial


def _host_name(header: str) -> str:
    try:
        return "" if "@" in header else urlsplit(f"//{header}").hostname or ""
    except ValueError:
        return ""
