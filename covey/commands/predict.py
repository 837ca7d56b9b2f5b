"""`covey predict`."""

import csv
import sys
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import click

from covey.commands.options import json_option, print_json, set_option


def _cell(value: object) -> object:
    """A spreadsheet must not take a label or a file's name for a formula."""
    if not isinstance(value, str) or not value.startswith(("=", "+", "-", "@", "\t", "\r")):
        return value
    return value if value[0] in "+-" and value[1:].replace(".", "", 1).isdigit() else f"'{value}"


def _lines(fields: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """A forecast has one for each step. Shares and faults are left to `--json`."""
    fields = {key: each for key, each in fields.items() if key not in ("shares", "sensor_fault")}
    lists = {key: each for key, each in fields.items() if isinstance(each, list)}
    for step, values in enumerate(zip(*lists.values(), strict=True), 1):
        yield fields | dict(zip(lists, values, strict=True)) | {"step": step}
    yield from [] if lists else [fields]


@click.command()
@click.argument("model", type=click.Path(path_type=Path))
@click.argument("data", type=click.Path(path_type=Path))
@set_option
@json_option
def predict(model: Path, data: Path, settings: tuple[str, ...], as_json: bool) -> None:
    """Print a released model's prediction for each window of some logs, as CSV.

    DATA is a log, a sound or an image, or a folder of them, and needs no labels. A window is named
    by its last row. --json gives predictions.
    """
    from covey.commands.progress import reading_logs
    from covey.commands.text import print_notes
    from covey.evaluation import job_of
    from covey.model import predictions_in
    from covey.predictor import Predictor

    predictor, notes = Predictor.from_file(model), list[str]()
    rows = predictions_in(data, predictor, job_of(predictor, settings), notes)
    if as_json:
        with reading_logs():
            predictions = list(rows)
        print_json({"predictions": predictions})
    else:
        writer = csv.writer(sys.stdout, lineterminator="\n")
        with nullcontext() if sys.stdout.isatty() else reading_logs():
            for index, row in enumerate(line for each in rows for line in _lines(each)):
                if not index:
                    writer.writerow(map(_cell, row))
                writer.writerow(map(_cell, row.values()))
    print_notes(notes)
