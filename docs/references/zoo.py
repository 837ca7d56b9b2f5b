"""zoo.md, from the architectures' and the layers' docstrings."""

import importlib
import inspect
import pkgutil

import covey_models

from covey import layers
from docs.references.python import call
from docs.references.records import WRITTEN, about, table

OPENING = """\
# The zoo and the layers

`model.architecture` takes one of these names, and `model.options` its options. Each sizes itself
from the job's window, channels and outputs. One with `steps` first shortens the window to about so
many rows.
"""
LAYERS = """\
## Layers

`covey.layers` has these, for [a `.py` file](models.md#your-own-py-file). A sequence is
`[batch, rows, channels]`. Tensors have `.shape`, and take `+ - * / @`. Those from `band_powers` on
are front ends: they have no weights, and cost no traffic.
"""


def _row(name: str) -> tuple[str, str, str]:
    module = importlib.import_module(f"covey_models.{name}")
    options = [*inspect.signature(module.build).parameters.values()][2:]
    summary = " ".join(module.__doc__.partition("\n\n")[0].split())
    return f"`{name}`", summary, ", ".join(f"`{each.name} = {each.default}`" for each in options)


def reference() -> str:
    names = [each.name for each in pkgutil.iter_modules(covey_models.__path__)]
    zoo = table(("Name", "What it is", "Options"), map(_row, names))
    functions = {name: getattr(layers, name) for name in layers.__all__ if name != "Tensor"}
    rows = ((call(name, each), about(each)) for name, each in functions.items())
    return "\n".join([OPENING, WRITTEN, zoo, LAYERS, table(("Layer", "Gives"), rows)])
