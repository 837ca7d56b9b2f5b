"""Writes a device's reports, and knows whether it has anything new to say."""

from covey.version import VERSION
from covey.wire.answers import Answer
from covey.wire.messages import Flag, Report, Usage
from edge_agent.core.condition import Condition
from edge_agent.core.discretion import Discretion
from edge_agent.core.holdings import Holdings
from edge_agent.core.releases import Releases
from edge_agent.core.voice import Identity


class Reporter:
    def __init__(
        self,
        identity: Identity,
        boot: bytes,
        holdings: Holdings,
        releases: Releases,
        condition: Condition,
        discretion: Discretion,
    ) -> None:
        self._tags, self._may_upload, self._boot = identity.tags, identity.may_upload, boot
        self._holdings, self._releases = holdings, releases
        self._condition, self._discretion = condition, discretion
        self.astray = False
        """The last weights that came were wrong, so the device asks for a snapshot."""
        self._said: tuple[object, ...] = ()
        self._said_link = (0, 0)

    @property
    def has_news(self) -> bool:
        return self._news() != self._said

    def _news(self) -> tuple[object, ...]:
        releases = self._releases
        return self._holdings.setup, releases.live, releases.refused, *self._condition.news()

    def write(
        self,
        *,
        seq: int,
        seen: int,
        answer: Answer | None,
        usage: Usage,
        hello: bool,
        idle: bool,
        busy: bool,
        away: int | None,
    ) -> Report:
        holdings, condition, live = self._holdings, self._condition, self._releases.live
        summary, self._said = condition.summary, self._news()
        counted, self._said_link = self._said_link, (usage.link_up, usage.link_down)
        with_usage = hello or idle or counted != self._said_link or usage.spare is not None
        raised = {
            Flag.HELLO: hello,
            Flag.BUSY: busy,
            Flag.ASTRAY: self.astray,
            Flag.QUERIES_ONLY: condition.reason and not condition.held,
            Flag.MAY_UPLOAD: self._may_upload,
        }
        report = Report(
            seq=seq,
            boot=self._boot,
            seen=seen,
            setup=holdings.setup,
            weights=b"".join(sorted(holdings.ids, key=live.weights.__ne__)),
            release=live.number,
            windows=(summary.train, summary.held_out) if summary else None,
            answer=answer,
            flags=sum(flag for flag, up in raised.items() if up),
            usage=usage if with_usage else None,
            reason=condition.reason,
            summary=summary if holdings.kit is None else None,
            tags=self._tags if hello and self._tags else None,
            refused=self._releases.refused,
            away=away,
            drift=condition.drift,
            behind=condition.behind,
            version=VERSION if hello else "",
        )
        return self._discretion.redact(report, blames_data=condition.blames_data)
