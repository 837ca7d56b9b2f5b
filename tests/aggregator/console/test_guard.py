"""Callers from beyond this machine, who are made up here: a test's servers stay on loopback."""

import asyncio

import pytest
from starlette.responses import Response

from aggregator.console.guard import Guard

TOKEN = {"authorization": "Bearer secret"}
PROXIED = {"x-forwarded-for": "192.0.2.7"}


def ask(bound_to, caller, host, headers, path="/metrics"):
    sent = []

    async def send(message):
        sent.append(message)

    pairs = [(key.encode(), value.encode()) for key, value in {"host": host, **headers}.items()]
    scope = {"type": "http", "method": "GET", "path": path, "headers": pairs, "client": (caller, 1)}
    asyncio.run(Guard(Response(b"data"), "secret", bound_to, b"page")(scope, None, send))
    assert b"frame-ancestors 'none'" in dict(sent[0]["headers"])[b"content-security-policy"]
    return sent[0]["status"], sent[1]["body"]


@pytest.mark.parametrize(
    ("bound_to", "caller", "host", "headers", "status"),
    [
        ("127.0.0.1", "127.0.0.1", "localhost:8420", {}, 200),
        ("::1", "::1", "[::1]:8420", {}, 200),
        ("0.0.0.0", "127.0.0.1", "127.0.0.1:8420", {}, 200),
        # From the network, whatever it claims.
        ("0.0.0.0", "192.0.2.7", "fleet.example", {}, 401),
        ("0.0.0.0", "192.0.2.7", "localhost", {}, 401),
        ("0.0.0.0", "192.0.2.7", "localhost", {"x-forwarded-for": "127.0.0.1"}, 401),
        ("0.0.0.0", "192.0.2.7", "fleet.example", TOKEN, 200),
        # A page whose own name now points at this machine.
        ("127.0.0.1", "127.0.0.1", "rebound.example:8420", {}, 403),
        ("127.0.0.1", "127.0.0.1", "127.0.0.1.rebound.example", {}, 403),
        ("127.0.0.1", "127.0.0.1", "rebound.example@localhost", {}, 403),
        ("127.0.0.1", "127.0.0.1", "[", {}, 403),
        ("0.0.0.0", "127.0.0.1", "rebound.example:8420", {}, 401),
        # Through a proxy on this machine.
        ("127.0.0.1", "127.0.0.1", "localhost", PROXIED, 401),
        ("127.0.0.1", "127.0.0.1", "fleet.example", PROXIED, 401),
        ("127.0.0.1", "127.0.0.1", "fleet.example", PROXIED | TOKEN, 200),
        # Another site's page, in a browser on this machine.
        ("127.0.0.1", "127.0.0.1", "localhost", {"sec-fetch-site": "cross-site"}, 403),
        ("127.0.0.1", "127.0.0.1", "localhost:8420", {"origin": "http://localhost:3000"}, 403),
        ("127.0.0.1", "127.0.0.1", "localhost:8420", {"origin": "http://localhost:8420"}, 200),
    ],
)
def test_who_may_read_the_metrics(bound_to, caller, host, headers, status):
    answer = ask(bound_to, caller, host, headers)
    assert answer[0] == status and (answer[1] == b"data") == (status == 200)


def test_a_stranger_gets_only_the_page_that_asks_for_the_token():
    def visit(path):
        return ask("0.0.0.0", "192.0.2.7", "fleet.example", {}, path)

    assert visit("/") == (401, b"page") and visit("/static/main.js")[0] == 200
    assert [visit(path)[0] for path in ("/metrics", "/healthz", "/staticky")] == [401] * 3


def test_a_caller_on_this_machine_needs_the_token_for_all_but_metrics_and_health():
    def visit(path, headers):
        return ask("127.0.0.1", "127.0.0.1", "localhost", headers, path)[0]

    paths = "/metrics", "/healthz", "/readyz", "/", "/api/status", "/metrics/../api/audit"
    assert [visit(path, {}) for path in paths] == [200] * 3 + [401] * 3
    assert {visit(path, TOKEN) for path in paths} == {200}
