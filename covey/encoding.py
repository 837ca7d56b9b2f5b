"""Finds the encoding of a log, a job file or a token file, with charset-normalizer."""

import codecs
import math
import re

_UTF16_PAIR = re.compile(rb"[^\0]\0[\t-~]\0")


def find_encoding(raw: bytes) -> str:
    """The codec that reads `raw`: UTF-8, UTF-16 or UTF-32, or Windows-1252 if none of them does."""
    if raw.isascii() and b"\0" not in raw:
        return "utf-8"  # Most agents never need the library's 2 MB.
    import charset_normalizer

    match = charset_normalizer.from_bytes(
        raw,
        cp_isolation=_candidates(raw),
        threshold=math.inf,  # By default it refuses text that is mostly digits and punctuation.
        preemptive_behaviour=False,  # A job's `encoding = "gbk"` is about its logs, not itself.
    ).best()
    return codecs.lookup(match.encoding).name if match else "cp1252"


def decode_text(raw: bytes) -> str:
    """A whole file's text, without its byte-order mark."""
    return raw.decode(find_encoding(raw), errors="replace").removeprefix("\ufeff")


def _candidates(raw: bytes) -> list[str]:
    """The encodings that the library may choose from.

    It judges by how much the text looks like prose, which a log does not. Left free, it reads a
    short "°C" in UTF-8 as Windows-1252's "Â°C", and in Windows-1252 as Chinese in UTF-16.
    """
    with_mark = ["utf_16", "utf_32"]  # It tries these only after a byte-order mark.
    # UTF-16 puts a NUL beside each ASCII character. The NULs of a power cut come in runs.
    if b"\0" in raw and 8 * len(_UTF16_PAIR.findall(raw)) > len(raw) - raw.count(0):
        return [*with_mark, "utf_16_le", "utf_16_be"]
    return [*with_mark, "utf_8"]
