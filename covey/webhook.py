"""Posts JSON to an address that the user gave. No redirect or proxy is followed."""

import base64
import contextlib
import http.client
import re
from urllib.parse import SplitResult, unquote, urlsplit

from covey.errors import InputError

_TIMEOUT_SECONDS = 10.0


def parse_http_url(text: str, flag: str) -> SplitResult:
    with contextlib.suppress(ValueError):
        url = urlsplit(text)
        web = url.scheme in ("http", "https")
        if web and url.hostname and url.port != 0 and re.fullmatch(r"[!-~]+", text):
            return url
    fix = "Write it like https://HOST/PATH, with anything but ASCII percent-encoded."
    raise InputError(f"{flag} is not a URL that can be posted to", fix)


def connection_to(url: SplitResult, timeout: float) -> http.client.HTTPConnection:
    kind = http.client.HTTPSConnection if url.scheme == "https" else http.client.HTTPConnection
    return kind(url.netloc.rpartition("@")[2], timeout=timeout)


def post(url: SplitResult, message: bytes) -> str:
    """Why it was not accepted; empty if it was. Only 2xx counts."""
    headers = {"Content-Type": "application/json"}
    if url.username:
        login = f"{unquote(url.username)}:{unquote(url.password or '')}".encode()
        headers["Authorization"] = f"Basic {base64.b64encode(login).decode()}"
    connection = connection_to(url, _TIMEOUT_SECONDS)
    try:
        connection.request(
            "POST", (url.path or "/") + f"?{url.query}" * bool(url.query), message, headers
        )
        status = connection.getresponse().status
        cause = "" if status // 100 == 2 else f"it answers {status}"
    except (OSError, ValueError, http.client.HTTPException) as error:
        cause = getattr(error, "strerror", None) or type(error).__name__
    finally:
        connection.close()
    return cause and f"can't post to {url.hostname}: {cause}"  # The path often holds a secret.
