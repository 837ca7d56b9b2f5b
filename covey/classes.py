"""Which labels name one class: "Idle" and "idle" do, on one device or on two."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

ENOUGH_WINDOWS = 20
"""For a new class to be learned. Fewer are as likely a slip of the pen."""
_TRUTHS = {"0": "false", "1": "true"}
"""A model with these classes takes booleans for them."""


def is_reading(label: str) -> bool:
    """A fraction with five digits or more is no class. It has slipped in from another column."""
    parts = re.fullmatch(r"[-+]?(\d+)[.,](\d+)", label)
    return parts is not None and len("".join(parts.groups()).strip("0")) >= 5


def class_key(label: str) -> str:
    """Equal for labels that differ only in case. A single letter is a code, so it keeps its own."""
    return label.casefold() if len(label) > 1 else label


def merged_classes(counts: Mapping[str, int]) -> dict[str, int]:
    """The count of each class, under its commonest spelling, sorted by name."""
    spellings: dict[str, str] = {}
    merged: Counter[str] = Counter()
    for label in sorted(counts, key=lambda label: (counts[label], label), reverse=True):
        merged[spellings.setdefault(class_key(label), label)] += counts[label]
    return dict(sorted(merged.items()))


def class_numbers(labels: Iterable[str], classes: Sequence[str]) -> list[int]:
    """Each label's place among the classes, or -1."""
    places = {_TRUTHS[name]: place for place, name in enumerate(classes) if name in _TRUTHS}
    places |= {class_key(name): place for place, name in enumerate(classes)}
    places |= {name: place for place, name in enumerate(classes)}  # A model may have both.
    return [places.get(label, places.get(class_key(label), -1)) for label in labels]


def other_classes(labels: Iterable[str], classes: Sequence[str]) -> list[str]:
    """The classes among these labels that are not among `classes`."""
    counts = Counter(labels)
    numbers = dict(zip(counts, class_numbers(counts, classes), strict=True))
    return list(merged_classes({label: n for label, n in counts.items() if numbers[label] < 0}))
