"""Reads TOML as people save it, paste it or type it on a command line."""

import re
import tomllib
import unicodedata
from pathlib import Path
from typing import Any

from covey.encoding import decode_text
from covey.errors import InputError

MAX_JOB_BYTES = 1 << 20


def read_table(path: Path, kind: str = "job") -> dict[str, Any]:
    """The TOML file at `path`. Errors call it a `kind` file, such as "job" or "scenario"."""
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_JOB_BYTES + 1)
    except OSError as error:
        raise InputError(
            f"can't read the {kind} file {path}: {error.strerror}",
            "Check the path" + ", or write a job with `covey init DIR`" * (kind == "job") + ".",
        ) from None
    if len(raw) > MAX_JOB_BYTES:
        raise InputError(f"{path} is over 1 MiB, too large for a {kind}", "Is it the right file?")
    # Editors differ in their line ends, their end-of-file mark and how they compose accents.
    text = unicodedata.normalize("NFC", re.sub(r"\r\n?", "\n", decode_text(raw)).rstrip("\x1a"))
    try:
        try:
            return tomllib.loads(text)
        except tomllib.TOMLDecodeError:
            return tomllib.loads(_without_paste_marks(text))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        cause = "it nests too deeply" if isinstance(error, RecursionError) else error
        raise InputError(
            f"{path} is not valid TOML: {cause}",
            'Write each key as key = value, with text in straight quotes: name = "pumps".',
        ) from None


def _without_paste_marks(text: str) -> str:
    """The text without the fences, odd spaces and curly quotes of a web page or word processor."""

    def plain(match: re.Match[str]) -> str:
        return match["quoted"] or ('"' if match[0] in "“”„" else " ")

    text = re.sub(r"(?m)^ *```\w* *$", "", text)
    return re.sub(r'(?P<quoted>"(?:[^"\\\n]|\\.)*+")|[“”„\xa0\u202f\u200b\ufeff]', plain, text)


def read_value(text: str) -> Any:
    """The TOML value in the text after `--set key=`, or else the text itself."""
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except (tomllib.TOMLDecodeError, RecursionError):
        return text.strip()  # The shell has eaten the quotes around text.
