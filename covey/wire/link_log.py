"""Tells the operator when a link goes down or comes back, without repeating itself."""

from covey.events import Notice
from covey.wire.cost import keepalive_advice
from covey.wire.link import Link


class LinkLog:
    """Turns a link's changes into lines for the log."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._said = ""
        self._dates_checked, self._keepalive = True, 0

    def news(self) -> list[Notice]:
        link = self._link
        if link.connected and self._dates_checked != link.check_dates:
            self._dates_checked = link.check_dates
            return [Notice("this clock is wrong, or the broker's certificate is out of date", True)]
        if link.connected and self._keepalive != link.limits.keepalive:
            self._keepalive = seconds = link.limits.keepalive
            text = f"the broker or the path to it needs a ping every {seconds} s"
            return [Notice(f"{text}. {keepalive_advice(seconds)}", True)] if seconds else []
        if link.connected and self._said:
            self._said = ""
            return [Notice("the broker is back")]
        # One failure is usual: a broker restarts, or has yet to learn a new device's login.
        if link.fault and link.failures > 1 and link.fault.cause != self._said:
            self._said = link.fault.cause
            return [Notice(f"{link.fault.one_line} Trying again.", True)]
        return []
