"""The flags that `covey demo`, `simulate`, `sweep` and `tune` share."""

from collections.abc import Callable
from pathlib import Path

import click

from covey.commands.options import json_option, set_option

Command = Callable[..., None]

seed_option = click.option(
    "--seed", type=click.IntRange(0, 2**32 - 1), metavar="N", help="Short for --set train.seed=N."
)

_FLEET_OPTIONS = (
    click.argument("job", type=click.Path(path_type=Path)),
    click.argument("fleet", type=click.Path(path_type=Path)),
    click.option("--devices", type=int, metavar="N", help="Deal the logs to this many devices."),
    click.option(
        "--split",
        default="file",
        show_default=True,
        metavar="file|time|dirichlet",
        help="How to deal them: each device from one log, a stretch of one, or a mix of classes.",
    ),
    click.option(
        "--alpha",
        type=float,
        metavar="A",
        help="For dirichlet: lower gives each device fewer classes.  [default: 0.5]",
    ),
    click.option("--windows", type=int, metavar="N", help="Training windows for each device."),
    click.option(
        "--scenario",
        type=click.Path(path_type=Path),
        metavar="FILE",
        help="The devices' links, speeds, hours and faults. --set scenario.KEY=VALUE works too.",
    ),
    click.option(
        "--processes", type=int, metavar="N", help="Local processes.  [default: one for each core]"
    ),
    click.option("--cluster", metavar="ADDRESS", help="Work on this Dask scheduler's workers."),
    seed_option,
    set_option,
    json_option,
)


def out_option(default: str, help: str) -> Callable[[Command], Command]:
    folder = click.Path(path_type=Path, file_okay=False)
    return click.option(
        "--out", type=folder, default=default, show_default=True, metavar="DIR", help=help
    )


def fleet_options(command: Command) -> Command:
    """Adds JOB, FLEET and their flags, under the names that the Python API gives them."""
    for option in reversed(_FLEET_OPTIONS):
        command = option(command)
    return command


def with_seed(settings: tuple[str, ...], seed: int | None) -> tuple[str, ...]:
    return settings if seed is None else (*settings, f"train.seed={seed}")
