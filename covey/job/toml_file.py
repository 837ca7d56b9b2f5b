"""Reads TOML as people save it, paste it or type it on a command line."""

import codecs
import re
import tomllib
import unicodedata
from pathlib import Path
from typing import Any

from covey.errors import InputError

MAX_JOB_BYTES = 1 << 20


def read_table(path: Path, kind: str = "job") -> dict[str, Any]:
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
    text = _as_text(raw)
    try:
        try:
            return tomllib.loads(text)
        except tomllib.TOMLDecodeError:
            return tomllib.loads(_unpasted(text))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        cause = "it nests too deeply" if isinstance(error, RecursionError) else error
        raise InputError(
            f"{path} is not valid TOML: {cause}",
            'Write each key as key = value, with text in straight quotes: name = "pumps".',
        ) from None


def _as_text(raw: bytes) -> str:
    """Text as editors save it: any usual encoding, line end and end-of-file mark."""
    if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = raw.decode("utf-16", errors="replace")
    elif b"\0" in raw[:2]:
        text = raw.decode("utf-16-le" if raw[0] else "utf-16-be", errors="replace")
    else:
        try:
            text = raw.decode("utf-8-sig")
        except UnicodeDecodeError:
            text = raw.decode("cp1252", errors="replace")
    return unicodedata.normalize("NFC", re.sub(r"\r\n?", "\n", text).rstrip("\x1a"))


def _unpasted(text: str) -> str:
    """Without what a web page or a word processor adds: fences, odd spaces and curly quotes."""

    def plain(match: re.Match[str]) -> str:
        return match["quoted"] or ('"' if match[0] in "“”„" else " ")

    text = re.sub(r"(?m)^ *```\w* *$", "", text)
    return re.sub(r'(?P<quoted>"(?:[^"\\\n]|\\.)*+")|[“”„\xa0\u202f\u200b\ufeff]', plain, text)


def read_value(text: str) -> Any:
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except (tomllib.TOMLDecodeError, RecursionError):
        return text.strip()  # The shell has eaten the quotes around text.
