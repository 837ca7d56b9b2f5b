"""Reads one cell as a number, however a logger or a spreadsheet spelt it."""

import math
import re
import unicodedata
from collections.abc import Iterable

NO_LABEL = frozenset(["", "nan", "null", "n/a", "na", "#n/a", "<na>", "\\n", "-", "--", "?"])
NO_READING = NO_LABEL | frozenset(
    [
        "none",
        "nil",
        "missing",
        "unavailable",
        "unknown",
        "undefined",
        "error",
        "err",
        "invalid",
        "ovf",
        "---",
        ".",
        "*",
        "-",
        "–",
        "—",
        "-nan",
        "nat",
        "n.a.",
        "#div/0!",
        "#value!",
        "#ref!",
        "#name?",
        "#num!",
        "#null!",
        "#nv",
        "1.#qnan",
        "-1.#ind",
        "1.#inf",
        "-1.#inf",
        "inf",
        "+inf",
        "-inf",
        "infinity",
        "-infinity",
    ]
)
_SWITCHES = {"true": 1.0, "on": 1.0, "yes": 1.0, "false": 0.0, "off": 0.0, "no": 0.0}

PLAIN = re.compile(r"[+-]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][+-]?[0-9]+)?")
_FORMATTED = re.compile(
    r"(?P<open>\()?(?P<sign>[+-])?(?P<body>[0-9.,]+(?:[ '’][0-9]{3}[0-9.,]*)*)"
    r"(?P<power>[eEdD][+-]?[0-9]+)?(?(open)\))(?P<minus>-)?"
    r"(?P<unit> ?(?:[%°]|[%°]?[^\W\d_]{1,4}[23]?(?:/[^\W\d_]{1,3}(?:\^?[23])?)?))?"
)
_GROUPED = {
    mark: re.compile(rf"[1-9][0-9]{{0,2}}(?:[{mark}][0-9]{{2,3}})*[{mark}][0-9]{{3}}")
    for mark in ".,"
}
_OTHER = {".": ",", ",": "."}
_HEX = re.compile(r"[+-]?0x[0-9a-f]{1,8}")
"""A longer one is an address, not a reading."""

MULTIPLES = {"k": 1e3, "μ": 1e-6, "u": 1e-6, "n": 1e-9}
UNITS_OR_MULTIPLES = {"K": 1e3, "M": 1e6, "G": 1e9, "m": 1e-3}


def read_number(cell: str, decimal: str = ".") -> float | None:
    """The cell's value, NaN for a word that means no reading, or None if it is not a number."""
    cell = cell.strip()
    if len(cell) > 64:
        return None
    if decimal == "." and PLAIN.fullmatch(cell):
        return float(cell)
    word = cell.casefold()
    if word in NO_READING:
        return math.nan
    if word in _SWITCHES:
        return _SWITCHES[word]
    if _HEX.fullmatch(word):
        return float(int(word, 16))
    match = _match(cell)
    if match is None:
        return None
    body = re.sub("[ '’]", "", match["body"])
    mark = _evident_mark(body) or decimal
    whole, _, fraction = body.partition(mark)
    if _OTHER[mark] in whole and not _GROUPED[_OTHER[mark]].fullmatch(whole):
        return None
    try:
        power = (match["power"] or "e0")[1:]
        value = float(f"{whole.replace(_OTHER[mark], '')}.{fraction}e{power}")
    except ValueError:
        return None
    value *= MULTIPLES.get((match["unit"] or "").strip(), 1)
    return -value if match["open"] or match["minus"] or match["sign"] == "-" else value


def unit_of(cell: str) -> str:
    """The "mA" of "12.5 mA", or ""."""
    match = _match(cell.strip())
    return (match["unit"] or "").strip() if match else ""


def number_body(cell: str) -> str:
    """The "1.250" of "-1.250 W", or "" for a cell that is no number."""
    match = _match(cell) if len(cell) <= 64 else None
    return match["body"] if match and any(map(str.isdigit, match["body"])) else ""


def decimal_mark(cells: Iterable[str]) -> str:
    """The decimal mark of most of these cells: "?" if all are like 1,234, or "" if none has one."""
    votes = {".": 0, ",": 0}
    doubtful = False
    for cell in cells:
        if ("." in cell or "," in cell) and len(cell) <= 64 and (match := _match(cell.strip())):
            if shown := _evident_mark(match["body"]):
                votes[shown] += 1
                if votes[shown] > 4 + 4 * votes[_OTHER[shown]]:
                    return shown
            else:
                doubtful |= "," in cell
    if any(votes.values()):
        return max(votes, key=lambda mark: votes[mark])
    return "?" if doubtful else ""


def class_name(cell: str) -> str:
    """One spelling for each label, so that "1" and "1.0" are one class. "" is no label."""
    cell = unicodedata.normalize("NFC", cell.strip())
    if cell.casefold() in NO_LABEL:
        return ""
    if whole := re.fullmatch(r"([+-]?[0-9]+)(?:[.,]0{1,2}|\.0*)?", cell):
        return str(int(whole[1]))
    if PLAIN.fullmatch(cell) and ("." in cell or "+" in cell) and math.isfinite(float(cell)):
        return number_text(float(cell))
    return cell


def number_text(value: float) -> str:
    """The shortest text of a number, with no ".0"; "" for one that is not finite."""
    if not math.isfinite(value):
        return ""
    return str(int(value)) if value.is_integer() and abs(value) < 1e19 else repr(value)


def _match(cell: str) -> re.Match[str] | None:
    if not cell.isascii():
        cell = unicodedata.normalize("NFKC", cell).replace("−", "-").replace("–", "-")
    match = _FORMATTED.fullmatch(cell)
    # 12.5V and 12 V are readings, and so is 2k, but 1A is a name.
    unit = (match and match["unit"]) or " "
    is_name = match and match["body"].isdigit() and unit[0].isalpha() and unit != "k"
    return None if is_name else match


def _evident_mark(body: str) -> str:
    """The decimal mark, or "" if there is none or it could mark thousands, as in 1,234."""
    last = max(body.rfind("."), body.rfind(","))
    if last < 0:
        return ""
    mark = body[last]
    if _OTHER[mark] in body:
        return mark
    if body.count(mark) > 1:
        return _OTHER[mark]
    return "" if _GROUPED[mark].fullmatch(body) else mark
