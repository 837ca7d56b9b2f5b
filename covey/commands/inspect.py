"""`covey inspect`: how one log is read."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from covey.commands.options import json_option, print_json, set_option

if TYPE_CHECKING:
    from covey.logs.survey import Column, LogSurvey

_SEPARATORS = {"\t": "tabs", ";": "semicolons", "|": "bars", ",": "commas", " ": "blanks"}


@click.command()
@click.argument("file", type=click.Path(path_type=Path))
@click.option("--job", type=click.Path(path_type=Path), help="Read with this job's [data] keys.")
@set_option
@json_option
def inspect(file: Path, job: Path | None, settings: tuple[str, ...], as_json: bool) -> None:
    """Show how a log is read, and what is skipped.

    Run it when a device's data looks wrong. If the log is ambiguous, try a setting:
    covey inspect log.csv --set data.date_order=dmy
    """
    from covey.commands.progress import reading_logs
    from covey.errors import InputError
    from covey.job_file import load_job, reading_settings
    from covey.logs.survey import survey

    if file.is_dir():
        raise InputError(f"{file} is a folder", f"Name one log in it, or run `covey init {file}`.")
    with reading_logs():
        found = survey(file, load_job(job, settings).data if job else reading_settings(settings))
    if as_json:
        print_json(_document(found))
    else:
        click.echo("\n".join(_report(file, found)))


def _document(found: "LogSurvey") -> dict[str, Any]:
    layout, clock = found.place.layout, found.place.clock
    shown = ("name", "values", "mean", "min", "max")
    return {
        "format": found.place.format,
        "separator": layout.separator if layout else None,
        "time": clock.columns.names if clock else (),
        "sensor_column": found.sensor_column,
        "rows": found.rows,
        "start": found.start,
        "end": found.end,
        "step": found.step,
        "columns": [
            {key: getattr(column, key) for key in shown}
            | ({"labels": column.levels} if column.mean is None and column.levels else {})
            for column in found.columns
        ],
        "skipped": found.skipped,
    }


def _report(file: Path, found: "LogSurvey") -> list[str]:
    from covey.logs.names import excerpt, listed

    layout, clock = found.place.layout, found.place.clock
    form: list[str] = [found.place.format]
    if layout:
        header = f"names on line {layout.header_line}" if layout.header else "no header"
        form = [f"delimited by {_SEPARATORS[layout.separator]}", header]
        form += ["decimal commas"] if layout.commas else []
    lines = [f"{click.format_filename(file)}: {found.rows:,} rows, {', '.join(form)}"]
    if found.sensor_column:
        lines.append(f'Long form: each "{excerpt(found.sensor_column)}" is a column.')
    if clock:
        how = [*clock.columns.roles[: clock.columns.form == "number"], *filter(None, [clock.order])]
        unit = "" if clock.dated else " s"
        lines.append(
            f"Time: {listed(clock.columns.names)}{f' ({how[0]})' if how else ''}, "
            f"from {found.start}{unit} to {found.end}{unit}"
            + (f", usually {found.step:g} s apart" if found.step else "")
        )
    else:
        lines.append("Time: none found, so rows count as evenly spaced. data.time names one.")
    names = [excerpt(column.name) for column in found.columns]
    width = max(map(len, ["column", *names]))
    lines += ["", f"{'column':{width}}  {'values':>9}  {'mean':>11}  {'min':>11}  {'max':>11}"]
    for name, column in zip(names, found.columns, strict=True):
        lines.append(f"{name:{width}}  {column.values:>9,}  {_contents(column)}".rstrip())
    return lines + (["", "Skipped:"] if found.skipped else []) + [f"  {s}" for s in found.skipped]


def _contents(column: "Column") -> str:
    from covey.logs.names import excerpt, listed

    if column.mean is not None:
        return "  ".join(f"{value:>11.6g}" for value in (column.mean, column.min, column.max))
    if column.levels:
        return f"text: {excerpt(listed(sorted(column.levels)), 70)}"
    return "text" if column.values else ""
