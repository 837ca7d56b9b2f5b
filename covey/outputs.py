"""The rule for every file that a command writes: it replaces only its own earlier output.

A folder's `.covey-outputs` lists the hash of each file that a command left there. A file may be
replaced or removed only by that command, only while it has that hash, and never if it is one of
the command's inputs. Anything else in the way is refused, before any work is done.

A log that grows has no lasting hash, so it is known by its lines. A state folder is its owner's
once it has a key.
"""

import contextlib
import glob
import hashlib
import os
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from urllib.parse import quote, unquote_to_bytes

import msgspec

from covey.errors import InputError
from covey.state.files import DATABASE, DEVICE_KEY, SNAPSHOT, read_file, write_atomically

_MANIFEST = ".covey-outputs"
AGENT_STATE = (
    *("lock", f"{DATABASE}*", DEVICE_KEY, "id", "token", "require", "tags", "refuse-job", "keys"),
    *("model.onnx", "jobs", "logs", "forgotten", "spare"),
)
AGGREGATOR_STATE = (
    *("lock", f"{DATABASE}*", "aggregator.key", "console.token", "console.log", "broker"),
    *("tensorboard/events.*.covey", SNAPSHOT),
)
"""With `AGENT_STATE`, what each process may replace or remove in its state folder."""

_HEAD_BYTES = 1 << 16


class _Entry(msgspec.Struct, frozen=True):
    command: str
    hashes: list[str]
    """Two while the file is being replaced, so that it is known whenever the command is stopped."""


class Outputs:
    """The files that one command may write in one folder. Raises `InputError` if any is taken.

    `patterns` are globs. `is_ours` knows a file that the manifest does not list, such as one from
    before there were manifests.
    """

    def __init__(
        self,
        folder: Path,
        command: str,
        patterns: Iterable[str],
        *,
        inputs: Iterable[Path] = (),
        is_ours: Callable[[Path], bool] = lambda path: False,
        flag: str = "--out",
    ) -> None:
        self.folder, self._command, self._is_ours, self._flag = folder, command, is_ours, flag
        self._patterns, self._inputs = list(patterns), list(inputs)
        self._earlier_files()

    def clear(self) -> None:
        """Remove the earlier output, so that none of it passes for a part of the new."""
        entries, found = _read_manifest(self.folder), self._earlier_files()
        listed = [name for name, entry in entries.items() if entry.command == self._command]
        for name in listed:  # What no pattern needs is left, if it is no longer only ours.
            with contextlib.suppress(InputError):
                found |= {name} if self._check(name, entries) else set()
        # The newest goes last, as `is_ours` may know the others by it.
        for name in sorted(found, key=lambda name: (self.folder / name).stat().st_mtime_ns):
            (self.folder / name).unlink()
            with contextlib.suppress(OSError):  # A folder that is not empty stays.
                for parent in Path(name).parents[:-1]:
                    (self.folder / parent).rmdir()
        if listed:
            self._save({name: entries[name] for name in entries.keys() - listed})

    def write(self, files: Mapping[str, bytes]) -> None:
        """Each file, by its path from the folder. A reader sees the old one or the new."""
        entries = _read_manifest(self.folder)
        new = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
        old = {name: _hash(self.folder / name) for name in files if self._check(name, entries)}
        self.folder.mkdir(parents=True, exist_ok=True)
        either = {name: _Entry(self._command, [new[name], old.get(name, "")]) for name in files}
        self._save(entries | either)
        for name, content in files.items():
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            write_atomically(self.folder / name, content)
        self._save(
            _read_manifest(self.folder)
            | {name: _Entry(self._command, [new[name]]) for name in files}
        )

    def _earlier_files(self) -> set[str]:
        if self.folder.exists() and not self.folder.is_dir():
            raise InputError(f"{self.folder} is not a folder", f"Give {self._flag} another path.")
        entries, names = _read_manifest(self.folder), set()
        for pattern in self._patterns:
            self._check_parents(pattern)
            matches = glob.glob(pattern, root_dir=self.folder, recursive=True)
            # A folder is only the way to what a recursive pattern matches.
            names |= {x for x in matches if "**" not in pattern or not _is_folder(self.folder / x)}
        return {name for name in sorted(names) if self._check(name, entries)}

    def _check(self, name: str, entries: Mapping[str, _Entry]) -> bool:
        """Whether an earlier output has this name. Raises `InputError` if something else has."""
        path, entry = self.folder / name, entries.get(name)
        self._check_parents(name)
        if path.is_symlink():
            raise self._refusal(path, "is a link")
        if not path.exists():
            return False
        refuse_input(path, self._inputs, self._flag)
        if not path.is_file():
            raise self._refusal(path, "is not a plain file")
        if entry and entry.command == self._command and _hash(path) in entry.hashes:
            return True
        if not path.stat().st_size or (entry is None and self._is_ours(path)):
            return True
        if entry and entry.command == self._command:
            raise self._refusal(path, "has changed since this command wrote it")
        raise self._refusal(path, "is not this command's earlier output")

    def _check_parents(self, name: str) -> None:
        for parent in Path(name).parents[:-1]:
            path = self.folder / parent
            if parent.name == ".." or path.is_symlink() or (path.exists() and not path.is_dir()):
                raise self._refusal(path, "is not a plain folder")

    def _refusal(self, path: Path, why: str) -> InputError:
        return InputError(
            f"{path} {why}, so it will not be overwritten",
            f"Move or delete it, or give {self._flag} another path.",
        )

    def _save(self, entries: Mapping[str, _Entry]) -> None:
        # A file's name need not be valid UTF-8.
        encoded = {quote(os.fsencode(name)): entry for name, entry in entries.items()}
        write_atomically(self.folder / _MANIFEST, msgspec.json.encode(encoded, order="sorted"))


def _read_manifest(folder: Path) -> dict[str, _Entry]:
    try:
        entries = msgspec.json.decode(read_file(folder / _MANIFEST) or b"", type=dict[str, _Entry])
    except (msgspec.DecodeError, UnicodeDecodeError):
        return {}
    named = {os.fsdecode(unquote_to_bytes(name)): entry for name, entry in entries.items()}
    return {name: entry for name, entry in named.items() if not os.path.isabs(name)}


def is_listed(folder: Path, name: str) -> bool:
    return name in _read_manifest(folder)


def write_output(
    path: Path,
    content: bytes,
    command: str,
    flag: str,
    *,
    inputs: Iterable[Path] = (),
    is_ours: Callable[[Path], bool] = lambda path: False,
) -> None:
    """A command's one file, which the user named. A link stands for the file that it leads to."""
    if path.exists() and not path.is_file():  # Such as /dev/stdout, which must stay as it is.
        path.write_bytes(content)
        return
    path = Path(os.path.realpath(path)) if path.is_symlink() else path
    if not path.parent.is_dir():
        raise InputError(f"the folder of {path} does not exist", f"Give {flag} another path.")
    refuse_input(path, inputs, flag)
    if read_file(path) != content:
        outputs = Outputs(path.parent, command, [], is_ours=is_ours, flag=flag)
        outputs.write({path.name: content})


def refuse_input(path: Path, inputs: Iterable[Path], flag: str) -> None:
    """Raises `InputError` if the path is one of the inputs, under any name."""
    if path.exists() and any(each.exists() and path.samefile(each) for each in inputs):
        raise InputError(
            f"{path} is an input of this command, so it will not be overwritten",
            f"Give {flag} another path.",
        )


def check_log(path: Path, line: re.Pattern[bytes], what: str, flag: str) -> None:
    """Raises `InputError` unless a file to append to, or rotate over, starts with our `line`s.

    The first may have been cut short, by a rotation or by a crash.
    """
    if not path.is_file():
        return
    with path.open("rb") as file:
        lines = file.read(_HEAD_BYTES).splitlines()[:2]
    if lines and not any(map(line.search, lines)):
        raise InputError(
            f"{path} holds something other than {what}, so it will not be written to",
            f"Move or delete it, or give {flag} another path.",
        )


def check_state_folder(folder: Path, patterns: Iterable[str]) -> None:
    """Raises `InputError` if a folder that is not yet Covey's has what a process would replace."""
    keyed = any((folder / key).exists() for key in (DEVICE_KEY, "aggregator.key"))
    if keyed or ((folder / DATABASE).exists() and _is_lock(folder / "lock")):
        return
    for path in sorted(each for pattern in patterns for each in folder.glob(pattern)):
        token = path.name == "token" and re.search(rb"covey\d+_", read_file(path) or b"")
        if not (token or _is_lock(path) or (_is_folder(path) and not any(path.iterdir()))):
            raise InputError(
                f"{folder} is not a state folder, and using it as one would overwrite {path}",
                "Give it a folder of its own.",
            )


def _is_lock(path: Path) -> bool:
    """A lock holds only its last owner's process id."""
    content = read_file(path) if path.name == "lock" else None
    return content is not None and bool(re.fullmatch(rb"[\d \0]{10}|", content))


def _is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def _hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
