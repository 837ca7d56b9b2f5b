"""`covey.Client`: the console's API, from Python."""

import http.client
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlencode

import msgspec

from aggregator.audit import AuditEntry
from aggregator.console.process import read_token
from aggregator.console.routes import Audit, Refusal, Releases, RoundList, Tokens
from aggregator.console.search import MOST_ROWS, Page
from aggregator.inquiries import Statistics
from aggregator.jobs.journal import RoundStatus
from aggregator.monitoring.device_status import DeviceStatus
from aggregator.monitoring.jobs import Jobs, JobStatus
from aggregator.monitoring.lineage import Lineage
from aggregator.monitoring.status import Status
from aggregator.monitoring.tokens import TokenStatus
from aggregator.remote import snapshot
from aggregator.token_terms import DEFAULT_LIFETIME, DEFAULT_USES
from aggregator.tokens import IssuedToken
from covey.errors import CoveyError, InputError
from covey.webhook import connection_to, parse_http_url

T = TypeVar("T")
PathName = str | os.PathLike[str]
Result = dict[str, Any]
_TIMEOUT_SECONDS = 300.0


class FleetClient:
    """All that the console can do. Give its `url` and `token`, or nearby, its `state` folder.

    `job` is the one that a call is about; by default, the first. A result's attributes are
    the JSON API's fields. Each change does what the command of its name does, and returns that
    command's `--json`. A refusal raises `InputError`.
    """

    def __init__(
        self,
        url: str | None = None,
        token: str | None = None,
        *,
        state: PathName = "covey-state",
        job: str | None = None,
    ) -> None:
        if url is None:
            with snapshot(Path(state)) as records:
                url, token = records.get("console", str), token or read_token(Path(state))
            if not url:
                raise InputError(
                    "this fleet's console is off", "Start it with --console HOST:PORT."
                )
        self._url, self._job = parse_http_url(url, "the console's address"), job
        self._token = (token or self._url.fragment.removeprefix("token=")).strip()

    def status(self) -> Status:
        return self._get("status", Status, job=self._job)

    def devices(self, search: str = "", **filters: str | int | bool) -> list[DeviceStatus]:
        """Every match. The filters are those of `GET /api/devices`, such as `state="offline"`."""
        found: list[DeviceStatus] = []
        while True:
            query = {"search": search, "job": self._job, "offset": len(found), "limit": MOST_ROWS}
            page = self._get("devices", Page, **query | filters)
            found += page.devices
            if len(found) >= page.matched or not page.devices or {"limit", "offset"} & {*filters}:
                return found

    def rounds(self) -> list[RoundStatus]:
        return self._get("rounds", RoundList, job=self._job).rounds

    def releases(self) -> list[Lineage]:
        return self._get("releases", Releases, job=self._job).releases

    def download(self, release: int | None = None) -> bytes:
        """Its ONNX file, which `covey.Model` takes. By default, the live one."""
        number = release or self._get("status", Status, job=self._job, devices=False).release
        if number is None:
            raise InputError("no release is live yet", "`status()` shows how far training is.")
        return self._call("GET", f"releases/{number:d}/model.onnx", {"job": self._job})

    def jobs(self) -> list[JobStatus]:
        return self._get("jobs", Jobs).jobs

    def audit(self) -> list[AuditEntry]:
        return self._get("audit", Audit).audit

    def tokens(self) -> list[TokenStatus]:
        return self._get("tokens", Tokens).tokens

    def token(
        self,
        *,
        expires: str = DEFAULT_LIFETIME,
        uses: int = DEFAULT_USES,
        gateway: bool = False,
        worker: bool = False,
    ) -> str:
        """A new join token. With `uses=0`, it lets any number of devices in."""
        terms = {"expires": expires, "uses": uses, "gateway": gateway, "worker": worker}
        return self._post("tokens", IssuedToken, terms).token

    def cancel(self, token: str) -> Result:
        """By its id, or "all"."""
        return self._post("cancel", Result, {"token": token})

    def stats(
        self,
        channel: str,
        *,
        tag: str | None = None,
        quantiles: Sequence[float] | None = None,
        bins: int | None = None,
        range: tuple[float, float] | None = None,
        wait: float = 60,
    ) -> Statistics:
        asked = {"channel": channel, "job": self._job, "tag": tag, "quantiles": quantiles}
        asked |= {"bins": bins, "range": range, "wait": wait}  # type: ignore[dict-item]
        return self._post("stats", Statistics, asked, wait)

    def apply(self, file: PathName, *, dry_run: bool = False) -> Result:
        return self._upload("apply", file, {"dry_run": dry_run})

    def propose(self, model: PathName) -> Result:
        return self._upload("propose", model, {"job": self._job})

    def label(self, file: PathName, columns: Mapping[str, str] | None = None) -> Result:
        """`columns` names the file's `device`, `start`, `end` or `label`, if it is not found."""
        return self._upload("label", file, {"job": self._job, **(columns or {})})

    def approve(self, release: int | None = None) -> Result:
        return self._steer("approve", release=release)

    def rollback(self, release: int | None = None, *, reset_training: bool = False) -> Result:
        return self._steer("rollback", release=release, reset_training=reset_training)

    def pin(self, release: int | None = None) -> Result:
        return self._steer("pin", release=release)

    def unpin(self) -> Result:
        return self._steer("unpin")

    def pause(self) -> Result:
        return self._steer("pause")

    def resume(self) -> Result:
        return self._steer("resume")

    def retire(self) -> Result:
        return self._steer("retire")

    def revoke(self, device: str) -> Result:
        return self._post("revoke", Result, {"device": device})

    def forget(self, device: str) -> Result:
        return self._post("forget", Result, {"device": device})

    def rotate(self) -> Result:
        """`covey keys rotate`, for a fleet that has no root key."""
        return self._post("rotate", Result, {})

    def _steer(self, route: str, **fields: object) -> Result:
        return self._post(route, Result, {"job": self._job, **fields})

    def _get(self, route: str, kind: type[T], **query: object) -> T:
        return self._decode(self._call("GET", route, query), kind)

    def _post(self, route: str, kind: type[T], fields: Mapping[str, object], wait: float = 0) -> T:
        given = {key: x for key, x in fields.items() if x is not None}
        body = msgspec.json.encode(given, enc_hook=lambda numpy: numpy.tolist())
        return self._decode(self._call("POST", route, {}, body, wait), kind)

    def _upload(self, route: str, file: PathName, query: dict[str, Any]) -> Result:
        try:
            content = Path(file).read_bytes()
        except OSError as error:
            raise InputError(f"can't read {file}: {error.strerror}", "Check the path.") from None
        answer = self._call("POST", route, {"name": Path(file).name, **query}, content)
        return self._decode(answer, Result)

    def _decode(self, content: bytes, kind: type[T]) -> T:
        try:
            return msgspec.json.decode(content, type=kind)
        except msgspec.DecodeError as error:
            raise CoveyError(
                f"{self._url.hostname} does not answer as this version of Covey does: {error}",
                "Give the console's address, and use the aggregator's version.",
            ) from None

    def _call(
        self,
        method: str,
        route: str,
        query: Mapping[str, object],
        body: bytes | None = None,
        wait: float = 0,
    ) -> bytes:
        given = {k: str(x).lower() if isinstance(x, bool) else x for k, x in query.items()}
        words = urlencode({key: value for key, value in given.items() if value is not None})
        path = f"{self._url.path.rstrip('/')}/api/{route}?{words}"
        connection = connection_to(self._url, _TIMEOUT_SECONDS + wait)
        try:
            connection.request(method, path, body, {"Authorization": f"Bearer {self._token}"})
            response = connection.getresponse()
            content = response.read()
        except (OSError, ValueError, http.client.HTTPException) as error:
            why = getattr(error, "strerror", None) or type(error).__name__
            raise CoveyError(
                f"can't reach the console at {self._url.hostname}: {why}",
                "Check that `covey serve` is running, and its --console.",
            ) from None
        finally:
            connection.close()
        if response.status != 200:
            said = self._decode(content, Refusal)
            raise (InputError if response.status < 500 else CoveyError)(said.error, said.fix)
        return content
