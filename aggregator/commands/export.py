"""`covey export`."""

import hashlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from aggregator.commands.state import job_option, state_option
from aggregator.commands.steer import operator
from covey.commands.options import json_option, print_json
from covey.commands.progress import working
from covey.commands.text import metric_rows, print_notes, printable, size, table
from covey.errors import CoveyError, InputError

if TYPE_CHECKING:
    from covey.formats.conversion import Converted, Ranges

_SUFFIXES = {"int8": (".int8.onnx", ".onnx"), "onnx": (".onnx",), "c": (".h", ".c")}
"""Those of each format. The first chooses it, as does any that no other format has."""


def _format_of(out: Path, stated: str | None) -> str:
    name = out.name.lower()
    fitting = [each for each, suffixes in _SUFFIXES.items() if name.endswith(suffixes)]
    if name.endswith(_SUFFIXES["int8"][0]):
        fitting = ["int8"]
    if not out.suffix:
        return stated or "onnx"
    if not fitting:
        raise InputError(
            f"Covey writes no {out.suffix} files",
            "End the name in .onnx, in .int8.onnx, or for a microcontroller in .h or .c.",
        )
    if stated not in (None, *fitting):
        raise InputError(
            f"{out.name} is no name for --format {stated}",
            f"End it in {' or '.join(_SUFFIXES[stated or ''])}.",
        )
    return stated or fitting[-1]


@click.command()
@click.argument("model", type=click.Path(path_type=Path), required=False)
@state_option
@job_option
@click.option("--release", type=int, metavar="N", help="Which release.  [default: the live one]")
@click.option(
    "--format",
    "stated",
    type=click.Choice(sorted(_SUFFIXES)),
    help="[default: by the suffix, .onnx, .int8.onnx, .h or .c]",
)
@click.option(
    "--data",
    type=click.Path(path_type=Path),
    metavar="DIR",
    help="For int8: labelled logs that give the ranges, and on which the loss is measured.  "
    "[default: the running fleet gives the ranges]",
)
@click.option(
    "-o",
    "--out",
    required=True,
    type=click.Path(path_type=Path, dir_okay=False),
    metavar="FILE",
    help="The file to write.",
)
@json_option
def export(
    model: Path | None,
    state: Path,
    job: str | None,
    release: int | None,
    stated: str | None,
    data: Path | None,
    out: Path,
    as_json: bool,
) -> None:
    """Write a release, or convert MODEL: as ONNX, int8 ONNX, or C for a microcontroller.

    Its input is float32 [batch, window, channels] in raw sensor units.

    \b
    Examples:
      covey export -o model.onnx
      covey export -o model.int8.onnx --data logs/
      covey export model.onnx -o model.h
    """
    from aggregator.inquiries import ask_ranges
    from covey.formats.conversion import Converted, to_c, to_int8
    from covey.outputs import write_output

    form, source = _format_of(out, stated), click.get_current_context().get_parameter_source
    if as_json and out.exists() and not out.is_file():
        raise InputError(f"{out} is not a plain file, and --json needs one", "Leave out --json.")
    if data and form != "int8":
        raise InputError("--data is only for int8", "Leave it out, or add --format int8.")
    if model and (job or release or source("state") is ParameterSource.COMMANDLINE):
        raise InputError(
            "MODEL is a file, and no release", "Leave out --state, --job and --release."
        )
    content, number, inputs, released = _read(model) if model else _render(state, job, release)
    name = str(model) if model else f"release {number}"

    def from_the_fleet(tensors: list[str]) -> "Ranges":
        if number is None:
            raise CoveyError("a file has no fleet to ask")
        found = ask_ranges(state, job, number, tensors, operator(), _say)
        return found.ranges, f"{found.devices:,} device(s)"

    def is_release(path: Path) -> bool:
        return hashlib.sha256(path.read_bytes()).digest() in released

    convert = {
        "onnx": lambda: Converted(content),
        "int8": lambda: to_int8(content, name, data or from_the_fleet),
        "c": lambda: to_c(content, name, out.name.partition(".")[0]),
    }[form]
    with working("converting"):
        made = convert()
    write_output(out, made.content, "export", "-o", inputs=inputs, is_ours=is_release)
    _say(f"wrote {name} to {out} ({size(len(made.content))})")
    if rows := _rows(made, len(content) if form == "int8" else 0):
        click.echo(table(rows), err=not out.is_file() or as_json)
    print_notes(made.notes)
    if as_json:
        facts: dict[str, Any] = {"model": out.resolve(), "release": number, "format": form}
        print_json(facts | made.facts())


def _rows(made: "Converted", float_bytes: int) -> list[tuple[str, str]]:
    if (cost := made.footprint) is None:
        return []
    flash = size(cost.flash_bytes)
    share = f"{flash}, {cost.flash_bytes / (float_bytes or 1):.0%} of float32's"
    rows = [
        ("flash", f"{share}, and a runtime" if float_bytes else f"about {flash}"),
        ("RAM", size(cost.ram_bytes)),
        ("operations", f"{cost.operations:,} a window"),
    ]
    rows += [("ranges from", made.ranges_from)] if made.ranges_from else []
    was, lost = dict(metric_rows(made.before)), made.accuracy_lost
    for name, now in metric_rows(made.after):
        rows.append((name, now if now == was.get(name) else f"{now}; float32 has {was.get(name)}"))
    return rows + ([] if lost is None else [("accuracy lost", f"{100 * lost:.2f} points")])


def _say(text: str) -> None:
    click.echo(printable(text), err=True)


_Source = tuple[bytes, int | None, list[Path], set[bytes]]
"""The model, its release's number, the files that are read, and the hash of every release."""


def _read(model: Path) -> _Source:
    from covey.predictor import Predictor

    Predictor.from_file(model)  # It says what is wrong with one that can't be used.
    return model.read_bytes(), None, [model], set()


def _render(state: Path, job: str | None, release: int | None) -> _Source:
    from aggregator.fleet.job_list import records_of
    from aggregator.jobs.releases import ReleaseStore
    from aggregator.monitoring.lineage import find_release, render_entry
    from aggregator.remote import snapshot
    from covey.job import Job
    from covey.job_file import named_files
    from covey.state.files import DATABASE

    with snapshot(state) as fleet:
        records = records_of(fleet, job)
        entry = find_release(records, release)
        inputs = [*state.glob(f"{DATABASE}*"), *named_files(records.need("job", Job)).values()]
        released = {x.release.digest for x in ReleaseStore(records).entries.values() if x.release}
        return render_entry(records, entry), entry.number, inputs, released
