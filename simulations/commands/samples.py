"""`covey samples`."""

from pathlib import Path

import click

_KINDS = "activity", "alarms", "forecasts", "images", "vibration"


@click.command()
@click.argument("kind", metavar="KIND", type=click.Choice(_KINDS))
@click.option(
    "-o",
    "--out",
    default=".",
    type=click.Path(path_type=Path, file_okay=False),
    metavar="DIR",
    help="Where to write fleet/ and test/.  [default: here]",
)
def samples(kind: str, out: Path) -> None:
    """Write a small fleet's files, to try Covey on.

    KIND is activity, alarms, forecasts, images or vibration. Activity is the demo's real
    recordings, and needs its extra. The others are made up.
    """
    from covey.outputs import Outputs
    from simulations.demo.samples import SAMPLES

    outputs, files = Outputs(out, "samples", ["fleet/**", "test/**"]), SAMPLES[kind]()
    outputs.clear()
    outputs.write(files)
    click.echo(f"wrote {len(files):,} files to {out / 'fleet'} and {out / 'test'}", err=True)
