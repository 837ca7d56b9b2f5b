"""What a core tells its operator: lines for the log, and standing warnings for `covey status`."""

from covey.events import Notice
from covey.state.records import Records


class OperatorLog:
    """Gathers `Notice` effects, and keeps the standing warnings in the records."""

    def __init__(self, records: Records) -> None:
        self._records = records
        self._notes = read_notes(records)
        self._notices: list[Notice] = []
        self._title = ""

    def of_job(self, records: Records, title: str) -> "OperatorLog":
        """One with its own standing warnings, whose lines start with the title, if there is one."""
        log = OperatorLog(records)
        log._notices, log._title = self._notices, title and f"{title}: "
        return log

    def notice(self, text: str, *, warning: bool = False) -> None:
        self._notices.append(Notice(self._title + text, warning))

    def note(self, subject: str, text: str) -> None:
        """Set a standing warning, or with no text, clear it."""
        if self._notes.get(subject, "") == text:
            return
        if text:
            self._notes[subject] = text
            self.notice(text, warning=True)
        else:
            del self._notes[subject]
        self._records.put("notes", self._notes)

    def drain(self) -> list[Notice]:
        notices = self._notices.copy()
        self._notices.clear()
        return notices


def read_notes(records: Records) -> dict[str, str]:
    """The standing warnings, by subject."""
    return records.get("notes", dict[str, str]) or {}
