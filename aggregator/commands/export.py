"""`covey export`."""

from pathlib import Path

import click

from aggregator.commands.state import state_option


@click.command()
@state_option
@click.option("--release", type=int, metavar="N", help="Which release.  [default: the live one]")
@click.option(
    "-o",
    "--output",
    required=True,
    type=click.Path(path_type=Path, dir_okay=False),
    metavar="FILE",
    help="The file to write.",
)
def export(state: Path, release: int | None, output: Path) -> None:
    """Write a release as one ONNX file that runs anywhere.

    Its input is float32 [batch, window, channels] in raw sensor units.
    """
    from aggregator.monitoring.status import read_model
    from aggregator.steering.remote import snapshot
    from covey.commands.text import size
    from covey.state.files import write_atomically

    with snapshot(state) as records:
        model = read_model(records, release)
    if output.exists() and not output.is_file():  # Such as /dev/stdout, which must stay as it is.
        output.write_bytes(model)
    else:
        write_atomically(output.resolve(), model)
    click.echo(f"wrote {output} ({size(len(model))})", err=True)
