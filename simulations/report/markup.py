"""Builds HTML and SVG elements. MarkupSafe escapes every string that is not already `Markup`."""

from collections.abc import Iterable

from markupsafe import Markup

from covey.commands.text import printable

Child = str | Iterable[str]


def tag(name: str, /, *children: Child, **attributes: str | float) -> Markup:
    """One element. `class_` is written as `class`, and `text_anchor` as `text-anchor`."""
    pairs = Markup().join(_attribute(key, value) for key, value in attributes.items())
    parts = (part for each in children for part in ([each] if isinstance(each, str) else each))
    content = Markup().join(part if isinstance(part, Markup) else printable(part) for part in parts)
    return Markup("<{0}{1}>{2}</{0}>").format(name, pairs, content)


def _attribute(key: str, value: str | float) -> Markup:
    text = printable(value) if isinstance(value, str) else f"{value:.5g}"
    return Markup(' {}="{}"').format(key.rstrip("_").replace("_", "-"), text)
