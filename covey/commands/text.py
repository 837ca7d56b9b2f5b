"""Plain text for a terminal. A user's own text is never taken as markup or escape codes."""

from collections.abc import Iterable, Mapping, Sequence

import click


def printable(text: str) -> str:
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def print_notes(notes: Iterable[str]) -> None:
    for note in notes:
        click.echo(f"note: {printable(note)}", err=True)


def size(count: float) -> str:
    for unit in ("B", "kB", "MB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:,.2f} GB"


def table(rows: Sequence[Sequence[object]]) -> str:
    cells = [[printable(str(cell)).replace("\n", " ") for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def metric_rows(metrics: Mapping[str, float]) -> list[tuple[str, str]]:
    return [
        (name, f"{value:,}" if isinstance(value, int) else f"{value:.4g}")
        for name, value in metrics.items()
    ]
