"""`covey export`."""

from pathlib import Path

import click

from aggregator.commands.state import state_option
from covey.commands.options import json_option, print_json


@click.command()
@state_option
@click.option("--release", type=int, metavar="N", help="Which release.  [default: the live one]")
@click.option(
    "-o",
    "--out",
    required=True,
    type=click.Path(path_type=Path, dir_okay=False),
    metavar="FILE",
    help="The file to write.",
)
@json_option
def export(state: Path, release: int | None, out: Path, as_json: bool) -> None:
    """Write a release as one ONNX file that runs anywhere.

    Its input is float32 [batch, window, channels] in raw sensor units.
    """
    from aggregator.monitoring.lineage import find_release, render_entry
    from aggregator.remote import snapshot
    from covey.commands.text import size
    from covey.errors import InputError
    from covey.state.files import write_atomically

    special = out.exists() and not out.is_file()  # Such as /dev/stdout, which must stay as it is.
    if special and as_json:
        raise InputError(f"{out} is not a plain file, and --json needs one", "Leave out --json.")
    with snapshot(state) as records:
        entry = find_release(records, release)
        model = render_entry(records, entry)
    if special:
        out.write_bytes(model)
    else:
        write_atomically(out.resolve(), model)
    click.echo(f"wrote release {entry.number} to {out} ({size(len(model))})", err=True)
    if as_json:
        print_json({"model": out.resolve(), "release": entry.number})
