"""Progress bars over rounds or trials, on stderr."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from covey.commands.text import printable
from covey.events import Notice

_MAX_WARNINGS = 10


class Bar:
    """One progress bar, with messages and a bounded number of warnings above it."""

    def __init__(self, progress: Progress, label: str, total: int) -> None:
        self._progress, self._label, self._total = progress, label, total
        self._task = progress.add_task(label, total=total, detail="")
        self._tenth = self._warnings = 0

    def update(self, done: int, detail: str = "") -> None:
        self._progress.update(self._task, completed=done, detail=detail)
        # A log file or a pipe gets a line for each tenth instead.
        if not self._progress.console.is_terminal and 10 * done // self._total > self._tenth:
            self._tenth = 10 * done // self._total
            self.say(f"{self._label} {done}/{self._total}  {detail}".rstrip())

    def say(self, text: str) -> None:
        self._progress.console.print(printable(text), markup=False, highlight=False, soft_wrap=True)

    def warn(self, notice: Notice) -> None:
        self._warnings += notice.warning
        if notice.warning and self._warnings <= _MAX_WARNINGS:
            self.say(f"warning: {notice.text}")
        elif notice.warning and self._warnings == _MAX_WARNINGS + 1:
            self.say("warning: further warnings are not shown")


@contextmanager
def progress_bar(label: str, total: int) -> Iterator[Bar]:
    console = Console(stderr=True)
    columns = (
        TextColumn("{task.description}"),
        BarColumn(30),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.fields[detail]}", markup=False),
    )
    with Progress(
        *columns, console=console, disable=not console.is_terminal, refresh_per_second=4
    ) as progress:
        yield Bar(progress, label, max(total, 1))


class Bars(ExitStack):
    """One bar after another, each begun by its first update."""

    def __init__(self, *, shown: bool) -> None:
        super().__init__()
        self._shown, self._label = shown, ""
        self._bar: Bar | None = None

    def update(self, label: str, done: int, total: int, detail: str = "") -> None:
        if self._shown and label != self._label:
            self.close()
            self._label, self._bar = label, self.enter_context(progress_bar(label, total))
        if self._bar:
            self._bar.update(done, detail)

    def warn(self, notice: Notice) -> None:
        if self._bar:
            self._bar.warn(notice)
