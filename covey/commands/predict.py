"""`covey predict`."""

import csv
import sys
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path

import click

from covey.commands.options import json_option, print_json, set_option


def _cell(value: object) -> object:
    """A spreadsheet must not take a label or a file's name for a formula."""
    if not isinstance(value, str) or not value.startswith(("=", "+", "-", "@", "\t", "\r")):
        return value
    return value if value[0] in "+-" and value[1:].replace(".", "", 1).isdigit() else f"'{value}"


@click.command()
@click.argument("model", type=click.Path(path_type=Path))
@click.argument("data", type=click.Path(path_type=Path))
@set_option
@json_option
def predict(model: Path, data: Path, settings: tuple[str, ...], as_json: bool) -> None:
    """Print a released model's prediction for each window of some logs, as CSV.

    DATA is a log or a folder of logs, and needs no labels. A window is named by its last row.
    """
    from covey.commands.progress import reading_logs
    from covey.commands.text import print_notes
    from covey.data import WindowBatch, scan_windows
    from covey.evaluation import describe, job_of
    from covey.predictor import Predictor
    from covey.sensors import out_of_range

    predictor = Predictor.from_file(model)
    job = job_of(predictor, settings)
    notes: list[str] = []
    outside: dict[object, str] = {}

    def batches() -> Iterator[WindowBatch]:
        for batch in scan_windows(data, job.data, notes):
            readings = batch.windows.reshape(-1, len(job.data.channels))
            if fault := out_of_range(readings, job.data.channels, predictor.profile):
                outside.setdefault(fault, f"{batch.source}: {fault}")
            yield batch

    rows = (
        place | fields
        for batch in batches()
        for place, fields in zip(
            batch.places(), describe(predictor, job, batch.windows), strict=True
        )
    )
    if as_json:
        with reading_logs():
            predictions = list(rows)
        print_json({"predictions": predictions})
    else:
        writer = csv.writer(sys.stdout, lineterminator="\n")
        with nullcontext() if sys.stdout.isatty() else reading_logs():
            for index, row in enumerate(rows):
                if not index:
                    writer.writerow(map(_cell, row))
                writer.writerow(map(_cell, row.values()))
    print_notes([*notes, *outside.values()])
