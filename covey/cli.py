"""The root of the `covey` command. Subcommands come from entry points and load lazily."""

import functools
import os
import sys
from importlib import metadata

import click

from covey.errors import CoveyError

_SERVER = "onnx", "amqtt", "rich", "loky", "dp_accounting", "markupsafe", "tensorboardX"
_EXTRAS = dict.fromkeys(_SERVER, "server")
_EXTRAS |= dict.fromkeys(("starlette", "uvicorn", "prometheus_client"), "server")
_EXTRAS |= dict.fromkeys(("dask", "distributed"), "cluster")
_EXTRAS |= dict.fromkeys(("mlflow", "pandas"), "mlflow")


@functools.cache
def _entry_points() -> dict[str, metadata.EntryPoint]:
    """Covey's own: to search every installed package would take longer than all the rest."""
    points = metadata.distribution("covey").entry_points.select(group="covey.commands")
    return {point.name: point for point in points}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(_entry_points())

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        point = _entry_points().get(cmd_name)
        return point.load() if point else None


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="covey")
def root() -> None:
    """Federated learning for fleets of sensor devices.

    New here? Run `covey demo`.
    """


def main() -> None:
    # Covey's own numerics are small: idle BLAS threads would only cost memory and CPU.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    try:
        root(prog_name="covey")
    except CoveyError as error:
        _fail(error)
    except ModuleNotFoundError as error:
        extra = _EXTRAS.get((error.name or "").partition(".")[0])
        if extra is None:
            raise
        _fail(
            CoveyError(
                f'this command needs Covey\'s "{extra}" extra ({error.name} is not installed)',
                f"In Covey's checkout, run: pip install '.[{extra}]'",
            )
        )
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        _fail(
            CoveyError(
                f"{place}{error.strerror or error}",
                "Check the path, its permissions and the free disk space.",
            )
        )


def _fail(error: CoveyError) -> None:
    from covey.commands.log import log, logging_json

    if logging_json():
        log.error("%s", error.one_line)
    else:
        click.echo(f"error: {error}", err=True)
    sys.exit(error.exit_status)
