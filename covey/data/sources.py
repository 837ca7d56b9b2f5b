"""What is remembered of each file, and which remembered file each one on disk now is."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple, TypeVar

import msgspec

from covey.errors import InputError
from covey.logs.files import Fingerprint, Stamp, natural_order

NOTHING_YET = "is empty", "has no rows of readings"
"""How the errors end that a file gives before its first row."""

Order = TypeVar("Order", bound=str)


class Source(msgspec.Struct, eq=False):
    """A file, or the sensor topic."""

    id: int
    name: str
    stamp: Stamp | None = None
    present: bool = True
    fingerprint: Fingerprint | None = None
    saved: bytes | None = None
    """The stream's progress."""
    readings: int = 0
    labels: list[str] = []
    start: float | None = None
    end: float | None = None
    """With `start`, the span of a log with dates."""
    zoned: bool = False
    date_order: str | None = None
    notes: list[str] = []
    error: tuple[str, str] | None = None
    ambiguous: bool = False

    def refuse(self, error: InputError | OSError, path: Path) -> None:
        if isinstance(error, OSError):
            # No stamp, so it is tried again: mending its permissions does not change a file.
            self.stamp = None
            error = unreadable(path, error)
        self.error = (error.cause, error.fix)


class Change(NamedTuple):
    name: str
    stamp: Stamp
    continues: Source | None
    """The source that this file is, grown or under a new name."""
    replaces: Source | None
    """The source that had this name, and is now nowhere."""


def find_changes(
    folder: Path, files: dict[str, Stamp], sources: Iterable[Source]
) -> tuple[list[Change], list[Source]]:
    """The files that differ from their sources, oldest first, and the sources that have gone."""
    sources = sorted(sources, key=lambda source: source.present)
    named = {source.name: source for source in sources}
    same = {
        name
        for name, source in named.items()
        if source.present and source.stamp and files.get(name) == source.stamp
    }
    loose = {s.id: s for s in sources if not (s.present and s.name in same)}
    changed = [name for name in files if name not in same]
    matches: dict[str, Source] = {}

    def claim(name: str, candidates: Iterable[Source | None], check: bool) -> None:
        for source in candidates if name not in matches else ():
            if source and source.id in loose and (not check or _continues(source, folder / name)):
                matches[name] = loose.pop(source.id)
                return

    stamped = {source.stamp: source for source in loose.values()}
    for name in changed:
        claim(name, [stamped.get(files[name])], check=False)
    for name in changed:
        own = named.get(name)
        # A file that changed without growing was edited, perhaps where no checksum looks.
        if own and (own.stamp is None or files[name].size > own.stamp.size):
            claim(name, [own], check=True)
    moved = [source for source in loose.values() if source.present][-64:]
    for name in changed:
        claim(name, (source for source in moved if source.name != name), check=True)
    changes = [
        Change(
            name,
            files[name],
            matches.get(name),
            loose.get(named[name].id) if name in named else None,
        )
        for name in sorted(changed, key=lambda name: (files[name].modified, natural_order(name)))
    ]
    return changes, [source for source in loose.values() if source.present]


def _continues(source: Source, path: Path) -> bool:
    try:
        return source.fingerprint is not None and source.fingerprint.continues_in(path)
    except OSError:
        return False


def only_order(orders: Iterable[Order | None]) -> Order | None:
    """The order of day and month, if every log that shows one shows the same."""
    shown = set(orders) - {None}
    return shown.pop() if len(shown) == 1 else None


def agreed_order(sources: Iterable[Source]) -> str | None:
    return only_order(source.date_order for source in sources)


def unreadable(path: Path, error: OSError) -> InputError:
    return InputError(f"can't read {path}: {error.strerror}", "Check its permissions.")


def most_telling(errors: list[InputError]) -> InputError:
    """The error of a file that is a log, before that of a file that never was one."""
    stray = (*NOTHING_YET, "is not text")
    return min(errors, key=lambda error: (error.cause.endswith(stray), "Did you" not in error.fix))
