"""What the example scripts share: their flags, and running the job that they lay out."""

import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import click

from covey.commands.options import json_option, set_option
from covey.errors import InputError
from covey.outputs import Outputs

LayOut = Callable[[Path, Path, str], None]


def example(job: str, lay_out: LayOut, *more_parts: str) -> click.Command:
    """`lay_out(data, out, part)` writes the logs under `out/fleet` and `out/test`."""
    parts = click.Choice(["test", "validation", *more_parts])

    @click.command(help="Lay DATA out as a fleet with its job.toml, and run `covey simulate`.")
    @click.argument("data", type=click.Path(exists=True, file_okay=False, path_type=Path))
    @click.option("--out", required=True, type=click.Path(file_okay=False, path_type=Path))
    @click.option("--part", type=parts, default="test", help="What to score.")
    @set_option
    @json_option
    def run(data: Path, out: Path, part: str, settings: tuple[str, ...], as_json: bool) -> None:
        try:
            files = {**_laid_out(lay_out, data, part), "job.toml": job.encode()}
        except (OSError, ValueError) as error:
            raise click.BadParameter(
                f"{error}. The script opens with what DATA holds.", param_hint="DATA"
            ) from None
        try:
            outputs = Outputs(
                out,
                "example",
                ["job.toml", "fleet/**", "test/**"],
                inputs=data.iterdir(),
                is_ours=lambda path: path.read_bytes() == files.get(str(path.relative_to(out))),
            )
            outputs.clear()
            outputs.write(files)
        except (InputError, OSError) as error:
            raise click.BadParameter(str(error), param_hint="--out") from None
        words = ["simulate", out / "job.toml", out / "fleet", "--test", out / "test", "--out", out]
        flags = [*(f"--set={each}" for each in settings), *["--json"] * as_json]
        os.execv(sys.executable, [sys.executable, "-m", "covey", *map(str, words), *flags])

    return run


def _laid_out(lay_out: LayOut, data: Path, part: str) -> dict[str, bytes]:
    with tempfile.TemporaryDirectory(prefix="covey-") as folder:
        for name in ("fleet", "test"):
            Path(folder, name).mkdir()
        lay_out(data, Path(folder), part)
        return {f"{x.parent.name}/{x.name}": x.read_bytes() for x in Path(folder).glob("*/*")}
