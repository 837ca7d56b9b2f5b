"""Finds a job's architecture: a zoo name or a user's file. Both load the same way."""

import inspect
import runpy
from collections.abc import Callable
from importlib import resources
from pathlib import Path
from typing import Any

from covey.algorithms import first_algorithm
from covey.compiler.fine_tuning import Pretrained
from covey.compiler.head import with_solved_head
from covey.compiler.imported import ImportedNetwork
from covey.errors import InputError, did_you_mean
from covey.graph.objective import Network
from covey.graph.parameters import fresh_names
from covey.graph.tensor import Tensor
from covey.job import Job
from covey.job.traits import Trait
from covey.tasks import task_of
from covey.tasks.pretrain import Pretrain
from covey.user_code import run_user_code

_CHECK = "Check that file and model.options; docs/zoo.md lists the layers."
_SIGNATURE = "Write `def build(x, outputs): ...`, as docs/models.md shows."


def zoo() -> dict[str, Path]:
    folder = Path(str(resources.files("covey_models")))
    return {file.stem: file for file in sorted(folder.glob("[a-z]*.py"))}


def load_network(job: Job, *, ask: bool = False) -> Network:
    """With `ask`, it refuses to guess at what an ONNX file leaves open."""
    network = _unsolved(job)
    if ask and isinstance(network, ImportedNetwork):
        network.require_answers()
    return with_solved_head(network) if Trait.SOLVED_HEAD in first_algorithm(job).gives else network


def _unsolved(job: Job) -> Network:
    if not task_of(job).architecture:  # Its head is all the model that it has.
        return lambda x, outputs: x
    if not job.model.start:
        return _architecture(job)
    release = Pretrained.read(job)
    return release.under_new_head(
        _architecture(release.architecture_for(job, Pretrain.architecture))
    )


def _architecture(job: Job) -> Network:
    name = job.model.architecture or task_of(job).architecture_for(job.data)
    if name.lower().endswith(".onnx"):
        return ImportedNetwork(Path(name), job)
    path = Path(name) if name.lower().endswith(".py") else zoo().get(name)
    if path is None:
        raise InputError(
            f'the zoo has no architecture "{name}" (model.architecture)',
            f"Choose one of {', '.join(zoo())}, or a .py or .onnx file.{did_you_mean(name, zoo())}",
        )
    if not path.is_file():
        raise InputError(f"{path} is not a file (model.architecture)", "Check the path.")
    build = run_user_code(path, lambda: runpy.run_path(str(path)), _CHECK).get("build")
    if not callable(build):
        raise InputError(f"{path} defines no function `build`", _SIGNATURE)
    _check_options(name, build, job.model.options)
    options = dict(job.model.options)
    if job.forecast.season and "season" in inspect.signature(build).parameters:
        options.setdefault("season", job.forecast.season)

    def network(x: Tensor, outputs: int) -> Tensor:
        with fresh_names():
            y = run_user_code(path, lambda: build(x, outputs, **options), _CHECK)
        if not isinstance(y, Tensor):
            raise InputError(
                f"`build` in {path} returned {type(y).__name__}, not a tensor",
                "Return the last layer's result. For a PyTorch or Keras model, export it to ONNX.",
            )
        return y

    return network


def _check_options(name: str, build: Callable[..., Any], options: dict[str, Any]) -> None:
    settings = list(inspect.signature(build).parameters.values())[2:]
    if any(setting.kind is setting.VAR_KEYWORD for setting in settings):
        return
    defaults = {setting.name: setting.default for setting in settings}
    for key, value in options.items():
        if key not in defaults:
            raise InputError(
                f'{name} has no option "{key}" (model.options)',
                f"Its options are: {', '.join(defaults) or 'none'}.{did_you_mean(key, defaults)}",
            )
        kind = type(defaults[key])
        if kind in (bool, int, float, str) and type(value) not in (kind, kind is float and int):
            raise InputError(
                f"model.options.{key} = {value!r} is of the wrong type for {name}",
                f"Give a value like its default, {defaults[key]!r}.",
            )
