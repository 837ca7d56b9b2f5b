"""Posts a message for each change in a fleet's releases and alerts.

It compares how things stand with what it has had accepted, which it keeps in the state folder. So
each change comes at least once, and one that was undone while the hook was down does not come.
"""

import hashlib
import html
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from aggregator.fleet.job_list import read_jobs
from aggregator.fleet.roster import FleetState
from aggregator.moments import moment
from aggregator.monitoring.lineage import read_lineage
from aggregator.monitoring.status import read_status
from aggregator.remote import snapshot
from covey.errors import CoveyError
from covey.state.files import read_file, write_atomically
from covey.state.lock import in_use
from covey.webhook import parse_http_url, post

_TOLD = "held", "canary", "live", "rolled back"
Message = dict[str, Any]


class _Told(msgspec.Struct):
    count: int = 0
    gists: dict[str, str] = {}
    """By subject."""
    alerts: dict[str, Message] = {}
    """Those that are open."""


class FleetWebhook:
    """The first time, it tells of the open alerts, and of no release that has been replaced."""

    def __init__(self, url: str, folder: Path) -> None:
        self._url, self._folder = parse_http_url(url, "--webhook"), folder
        self._file = folder / f"webhook-{hashlib.sha256(url.encode()).hexdigest()[:12]}.json"
        with snapshot(folder) as records:
            self._fleet = records.need("fleet", FleetState).id

    def catch_up(self) -> None:
        """Raises `CoveyError` if a message is not accepted."""
        try:
            told, first = msgspec.json.decode(read_file(self._file) or b"", type=_Told), False
        except msgspec.DecodeError:
            told, first = _Told(), True
        now = {subject: (gist, message) for subject, gist, message in self._subjects()}
        for subject, alert in told.alerts.items():
            cleared = alert | {"state": "cleared", "text": f"Cleared: {alert['text']}"}
            now.setdefault(subject, ("", cleared))
        told.gists = {subject: gist for subject, gist in told.gists.items() if subject in now}
        past = {k: gist for k, (gist, _) in now.items() if first and gist == "rolled back"}
        told.gists |= past
        for subject, (gist, message) in now.items():
            if told.gists.get(subject) != gist:
                name = f"{self._fleet} {told.count} {subject} {gist}"
                self._send(name, message | {"fleet": self._fleet})
                told.count, told.gists[subject] = told.count + 1, gist
                told.alerts.pop(subject, None)
                told.alerts |= {subject: message} if message["state"] == "raised" else {}
                write_atomically(self._file, msgspec.json.encode(told))

    def _send(self, name: str, message: Message) -> None:
        # Slack and its like would take a device's name in angle brackets for a mention or a link.
        text, own = html.escape(message["text"], quote=False), hashlib.sha256(name.encode())
        whole = {"id": own.hexdigest()[:32], "time": moment(time.time()), **message, "text": text}
        if fault := post(self._url, msgspec.json.encode(whole)):
            raise CoveyError(fault, "Check --webhook.")

    def _subjects(self) -> Iterator[tuple[str, str, Message]]:
        """Each one's name, what must change for it to be told again, and its message."""
        with snapshot(self._folder) as records:
            status = read_status(records, running=in_use(self._folder))
            jobs = {job.name: read_lineage(job.records(records)) for job in read_jobs(records)}
        for job, each in ((job, x) for job, lineage in jobs.items() for x in lineage):
            if each.release and each.state in _TOLD:
                text = f"{job}: release {each.release} is {each.state}"
                facts = {name: getattr(each, name) for name in ("release", "cohort", "metrics")}
                message = {"event": "release", "state": each.state, "job": job, **facts}
                text += f": {each.reason}" * bool(each.reason)
                yield f"release {each.release} {job}", each.state, message | {"text": text}
        for alert in status.alerts:
            # One kind may have several causes, which its words tell apart. Its figures may change.
            cause = "".join(filter(str.isalpha, alert.text.removeprefix(f"{alert.job}: ")))[:24]
            message = {"event": "alert", "state": "raised", **msgspec.to_builtins(alert)}
            gist = repr((alert.severity, alert.devices))
            yield f"alert {alert.kind} {cause} {alert.job}", gist, message
