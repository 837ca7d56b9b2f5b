"""Knows units of measurement: how they are spelt, where a name states one, and how they convert.

A spelling may have several meanings: `g` is a gram or the Earth's gravity. Two spellings convert
only if every pair of their meanings that measure the same quantity gives the same conversion.
"""

import functools
import itertools
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

_PREFIXES = {"p": 1e-12, "n": 1e-9, "μ": 1e-6, "u": 1e-6, "m": 1e-3, "c": 1e-2, "d": 0.1}
_PREFIXES |= {"h": 1e2, "k": 1e3, "M": 1e6, "G": 1e9}
_G, _LB = 9.80665, 0.45359237
_TABLE: tuple[tuple[str, float, str, str], ...] = (
    # Spellings; the size; of what (earlier units, or a new quantity); the first one's prefixes.
    # Prefixes that no sensor uses are left out, so that a header in capitals can mean mV by MV.
    ("s sec secs second seconds", 1, "time", "nμum"),
    ("min mins minute minutes", 60, "s", ""),
    ("h hr hrs hour hours", 3600, "s", ""),
    ("day days", 86400, "s", ""),
    ("m meter meters metre metres", 1, "length", "nμumck"),
    ("in inch inches", 0.0254, "m", ""),
    ("ft foot feet", 0.3048, "m", ""),
    ("mi mile miles", 1609.344, "m", ""),
    ("L l liter liters litre litres", 1e-3, "m3", "μumcdhk"),
    ("ml", 1e-6, "m3", ""),
    ("lpm", 1, "L/min", ""),
    ("cfm", 1, "ft3/min", ""),
    ("gal gallon gallons", 1, "gallons, US or imperial", ""),
    ("gpm", 1, "gal/min", ""),
    ("kph kmh kmph", 1, "km/h", ""),
    ("mph", 1, "mi/h", ""),
    ("mps", 1, "m/s", ""),
    ("kn kt kts knot knots", 1852, "m/h", ""),
    ("mps2", 1, "m/s2", ""),
    ("N newton newtons", 1, "force", "mkM"),
    ("kgf", _G, "N", ""),
    ("lbf", _G * _LB, "N", ""),
    ("Nm", 1, "N·m", "mk"),
    ("Pa pascal", 1, "N/m2", "mhkMG"),
    ("bar bars", 1e5, "Pa", "md"),
    ("bara", 1e5, "Pa", ""),
    ("psi psia", 1, "lbf/in2", ""),
    ("atm", 101325, "Pa", ""),
    ("mmHg", 133.322387415, "Pa", ""),
    ("inHg", 25.4, "mmHg", ""),
    ("mmH2O", _G, "Pa", ""),
    ("inH2O", 25.4 * _G, "Pa", ""),
    ("Torr", 101325 / 760, "Pa", "m"),
    ("barg", 1, "pressure above the air's", "m"),
    ("psig", _G * _LB / 0.0254**2 / 1e5, "barg", ""),
    ("g gram grams", 1, "mass", "nμumk"),
    ("lb lbs pound pounds", 1000 * _LB, "g", ""),
    ("oz", 1 / 16, "lb", ""),
    ("tonne tonnes", 1e6, "g", ""),
    ("g G", _G, "m/s2", "μum"),
    ("rad radian radians", 1, "angle", "μum"),
    ("deg ° degree degrees", math.pi / 180, "rad", "m"),
    ("rev", 360, "deg", ""),
    ("dps", 1, "deg/s", "m"),
    ("rpm", 1, "rev/min", "k"),
    ("rps", 1, "rev/s", ""),
    ("Hz hertz", 1, "frequency", "kMG"),
    ("bpm", 1, "pulse", ""),
    ("V v volt volts Vdc Vac", 1, "voltage", "nμumk"),
    ("A amp amps ampere amperes", 1, "current", "pnμumk"),
    ("W w watt watts", 1, "N·m/s", "μumkMG"),
    ("VA", 1, "apparent power", "kM"),
    ("kvar", 1, "reactive power", ""),
    ("hp", 1, "horsepower, metric or imperial", ""),
    ("Ω", 1, "V/A", "mkM"),
    ("ohm ohms", 1, "V/A", "k"),
    ("S", 1, "A/V", "μum"),
    ("J joule joules", 1, "W·s", "mkMG"),
    ("Wh", 1, "W·h", "mkMG"),
    ("Ah", 1, "A·h", "m"),
    ("F", 1, "A·s/V", "pnμum"),
    ("T tesla", 1, "flux density", "nμum"),
    ("G gauss", 1e-4, "T", "m"),
    ("lx lux", 1, "illuminance", "k"),
    ("% percent pct", 1, "share", ""),
    ("%RH RH% RH", 1, "%", ""),
    ("ppm", 1e-4, "%", ""),
    ("ppb", 1e-7, "%", ""),
    ("dB", 1, "level", ""),
    ("dBA", 1, "weighted sound level", ""),
    ("dBm", 1, "power level", ""),
    ("counts LSB ADC", 1, "converter steps", ""),
)
_TEMPERATURES = (
    ("K k °K degK kelvin", 1.0, 0.0),
    ("°C C c degC oC celsius centigrade °celsius", 1.0, 273.15),
    ("°F F f degF oF fahrenheit °fahrenheit", 5 / 9, 459.67 * 5 / 9),
)
ALSO_WORDS = frozenset(["in", "min"])
"""In "temp (min)" these are no units."""

_FACTOR = re.compile(r"(.+?)(?:\^?(-?[1-4]))?")
_DEGREES = re.compile(r"(?:°|\*|deg(?:rees?|s|\.)?|grad)[ _]*(?=[cfk]\b|celsius|fahr|kelv)", re.I)
_PIECE = re.compile(r"[(\[{,]\s*(?:in\s)?([^()\[\]{},]+)")
_SUFFIX = re.compile(r"(.+?)(?:[\s_/]+(?:in\s)?|(?=°))([^\s_]+)")
_NOT_SUFFIXES = re.compile(
    "in|mins?|second|us|pa|mi|o[cf]|rev|kn|kt|hp|rh|hr|day|hour|minute|amp|v[ad]c?"
)
"""Units that at the end of a name are more often something else."""


@dataclass(frozen=True)
class Conversion:
    """From one unit to another: multiply by `scale`, then add `offset`."""

    scale: float = 1.0
    offset: float = 0.0


@dataclass(frozen=True)
class _Meaning:
    quantity: frozenset[tuple[str, int]]
    """The power of each base quantity."""
    scale: float
    offset: float = 0.0


@dataclass(frozen=True)
class NamedUnit:
    """A column's name, taken apart."""

    stem: str
    unit: str
    """As it is written, or "" if the name states none."""


def is_unit(text: str) -> bool:
    return bool(_meanings(text))


@functools.lru_cache(maxsize=1024)
def conversion(stated: str, wanted: str) -> Conversion | None:
    """How a value in the unit `stated` becomes one in `wanted`, or None if that is not certain."""
    if stated == wanted:
        return Conversion()
    found = {
        Conversion(_round(a.scale / b.scale), _round((a.offset - b.offset) / b.scale))
        for a, b in itertools.product(_meanings(stated), _meanings(wanted))
        if a.quantity == b.quantity
    }
    if len(found) == 1:
        return found.pop()
    return Conversion() if stated.casefold() == wanted.casefold() and found else None


def split_unit(name: str, beside: Iterable[str] = ()) -> NamedUnit:
    """The unit in "Temp (°C)", "Temp, °F", "Temp °F" or "p_kPa". `beside` are the other names."""
    if (second := second_of(name)) and any(other.lower() == second for other in beside):
        return NamedUnit(name, "")
    return _split_unit(name)


def second_of(name: str) -> str:
    """The name, in lower case, beside which this one's letter is no unit. Empty if none is.

    Beside temp_b, temp_c is a third sensor. So is a phase: "current (A)", "current (B)".
    """
    unit = _split_unit(name).unit
    if len(unit) != 1 or unit.upper() not in "ACFK":
        return ""
    at = name.rindex(unit)
    return f"{name[:at]}b{name[at + 1 :]}".lower()


@functools.lru_cache(maxsize=8192)
def _split_unit(name: str) -> NamedUnit:
    for piece in reversed(list(_PIECE.finditer(name))):
        if is_unit(unit := piece[1].strip()):
            return NamedUnit(name[: piece.start()].strip(), unit)
    if suffix := _SUFFIX.fullmatch(name):
        stem, unit = suffix.groups()
        # With no bracket to mark it, a letter or a short word is more often part of the name.
        if len(unit) == 1 and unit.isalpha():
            certain = unit.upper() in "CFK" and "temp" in stem.lower()
        else:
            certain = unit == "Pa" or not _NOT_SUFFIXES.fullmatch(unit.lower())
        if certain and not re.fullmatch(r"[^/]+\d", unit) and is_unit(unit):
            return NamedUnit(stem, unit)
    return NamedUnit(name, "")


def _round(value: float) -> float:
    return float(f"{value:.13g}")


@functools.lru_cache(maxsize=1024)
def _meanings(text: str) -> list[_Meaning]:
    if not 0 < len(text) <= 24:
        return []
    plain = unicodedata.normalize("NFKC", re.sub("[º˚]", "°", text)).replace("−", "-")
    plain = _DEGREES.sub("°", plain.strip()).replace("**", "^").replace(" per ", "/")
    return _compound(re.sub(r"% (?=rh)", "%", plain, flags=re.I), _symbols())


def _compound(text: str, symbols: dict[str, list[_Meaning]]) -> list[_Meaning]:
    """The meanings of a product of powers, such as "m/s^2" or "m s-2"."""
    if whole := _look_up(text, symbols):
        return whole
    factors: list[list[_Meaning]] = []
    powers: list[int] = []
    for at, part in enumerate(text.split("/")):
        for factor in re.split(r"[·⋅*. ]+", part.strip()):
            match = _FACTOR.fullmatch(factor)
            # "T1" and "A2" are names. Only lengths and times are raised to a power.
            if match is None or (match[2] and not re.fullmatch("[mck]?m|s|sec|ft|in|h", match[1])):
                return []
            factors.append(_look_up(match[1], symbols))
            powers.append(int(match[2] or 1) * (-1 if at else 1))
    if len(factors) > 4 or powers == [1]:
        return []
    return [_product(each, powers) for each in itertools.product(*factors)]


def _look_up(symbol: str, symbols: dict[str, list[_Meaning]]) -> list[_Meaning]:
    if symbol in symbols or len(symbol) < 2:
        return symbols.get(symbol, [])
    folded = symbol.casefold()
    return [each for other in symbols if other.casefold() == folded for each in symbols[other]]


def _product(factors: Iterable[_Meaning], powers: list[int]) -> _Meaning:
    total: Counter[str] = Counter()
    scale = 1.0
    for factor, power in zip(factors, powers, strict=True):
        total.update({base: power * own for base, own in factor.quantity})
        scale *= factor.scale**power
    return _Meaning(frozenset(item for item in total.items() if item[1]), scale)


@functools.cache
def _symbols() -> dict[str, list[_Meaning]]:
    symbols: dict[str, list[_Meaning]] = {}
    for spellings, size, of, prefixes in _TABLE:
        base = (_compound(of, symbols) or [_Meaning(frozenset([(of, 1)]), 1)])[0]
        names = spellings.split()
        sizes = dict.fromkeys(names, size) | {p + names[0]: size * _PREFIXES[p] for p in prefixes}
        for name, scale in sizes.items():
            symbols.setdefault(name, []).append(_Meaning(base.quantity, base.scale * scale))
    for spellings, scale, offset in _TEMPERATURES:
        for name in spellings.split():
            meaning = _Meaning(frozenset([("temperature", 1)]), scale, offset)
            symbols.setdefault(name, []).append(meaning)
    return symbols
