"""Fits a file's input and output to the job's windows, and proves that the import is faithful."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

import covey.graph.gradients
import covey.graph.importer.converters  # noqa: F401 - fills the table.
from covey.errors import InputError
from covey.graph import ops
from covey.graph.export import export_graph, export_header
from covey.graph.importer.lifting import lift
from covey.graph.importer.linear_models import unpack_linear_models
from covey.graph.importer.obstacles import BadNode, ProbeError, Unrunnable
from covey.graph.importer.probe import MAX_VALUES, Probe, probe, run
from covey.graph.importer.reading import read_model
from covey.graph.importer.repairs import repair
from covey.graph.importer.single_batch import probe_singly
from covey.graph.tensor import BATCH, Shape, Tensor, placeholder, weights_of
from covey.graph.training_mode import for_inference

_Dims = list[int | None]
_MAX_BATCH = 4096


@dataclass(frozen=True)
class ImportedModel:
    """A network, for `tasks`, that computes what the file does."""

    probe: Probe
    channels_first: bool

    def __call__(self, x: Tensor, outputs: int) -> Tensor:
        given = ops.move_axis(x, 2, 1) if self.channels_first else x
        example = self.probe.values[self.probe.input]
        y = lift(self.probe, ops.cast(given, example.dtype))
        result = self.probe.values[self.probe.output]
        if y.size == x.size and np.squeeze(result).shape == np.squeeze(example).shape:
            y = ops.reshape(y, given.shape)  # A reconstruction, laid out as the input was.
            return ops.move_axis(y, 1, 2) if self.channels_first else y
        if y.node.op == "Div" and result.min() >= 0 and np.isclose(result.sum(), 1):
            # Probabilities worked out by hand. As a Softmax, the task knows them for what they are.
            floored = ops.elementwise("Max", ops.reshape(y, [BATCH, -1]), 1e-30)
            return ops.softmax(ops.elementwise("Log", floored))
        return ops.reshape(y, [BATCH, *result.shape[result.shape[:1] == (1,) :]])


class ModelFile:
    """A user's ONNX file, read and repaired, that can be fitted to a job's windows."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._model = read_model(path)
        self.metadata = {entry.key: entry.value for entry in self._model.metadata_props}
        graph = self._model.graph
        self._output = self._find_output()
        unpack_linear_models(self._model)
        repair(graph)
        stored = {tensor.name for tensor in graph.initializer}
        inputs = [x for x in graph.input if x.name not in stored]
        if len(inputs) != 1:
            raise InputError(
                f"{path} has {len(inputs)} inputs: {', '.join(x.name for x in inputs):.200}",
                "Export it with one input, the window, and with its weights inside.",
            )
        self._input, kind = inputs[0].name, inputs[0].type.tensor_type
        if kind.elem_type not in (
            onnx.TensorProto.FLOAT,
            onnx.TensorProto.INT64,
            onnx.TensorProto.INT32,
        ):
            raise InputError(
                f"{path} doesn't take float32 or integers",
                "Convert the model and its example input to float32, and export it again.",
            )
        self.dtype = helper.tensor_dtype_to_np_dtype(kind.elem_type)
        self._dims: _Dims = [d.dim_value if d.dim_value > 0 else None for d in kind.shape.dim]

    def _find_output(self) -> str:
        """The first that holds floats. A classifier's labels and maps are passed over."""
        graph = self._model.graph
        maps = {node.output[0]: node.input[0] for node in graph.node if node.op_type == "ZipMap"}
        for y in graph.output:
            if y.name in maps or y.type.tensor_type.elem_type == onnx.TensorProto.FLOAT:
                return maps.get(y.name, y.name)
        raise InputError(
            f"{self.path} has no float32 output",
            "Export it in float32, with scores or probabilities as an output.",
        )

    def likely_window(self) -> tuple[int, int]:
        """(rows, channels) for when there is no job. An axis of free length is taken as 128."""
        sizes = [size or 128 for size in self._dims[len(self._dims) > 1 :]]
        if len(self._dims) > 2 and self._dims[0] not in (1, None) and self._dims[1] in (1, None):
            sizes = [self._dims[0] or 1, *sizes[1:]]  # Time comes before the batch.
        return math.prod(sizes[:-1]), sizes[-1] if sizes else 1

    def fit(self, rows: int, channels: int) -> ImportedModel:
        failure = None
        for shape, channels_first in self._layouts(rows, channels):
            try:
                imported = ImportedModel(self._probe(shape), channels_first)
                self._verify(imported, rows, channels)
                return imported
            except BadNode as error:
                raise Unrunnable(self.path, error.args) from None
            except (ProbeError, ValueError) as error:
                failure = failure or error
        takes = f"[{', '.join(str(size or 'any') for size in self._dims)}]"
        if failure is None:
            raise InputError(
                f"{self.path} takes {takes}, but the job's windows are [batch, {rows}, {channels}]",
                "Match data.window and data.channels to the model, or export it for these. "
                "Channels may come first or last.",
            )
        fixed = len(self._dims) > 1 and self._dims[0] not in (1, None)
        raise InputError(
            f"{self.path} takes {takes}, but can't be used on one window of {rows} rows and "
            f"{channels} channels: {failure}",
            "Export it with a batch size of 1, or a dynamic one."
            if fixed
            else "Check data.window and data.channels, and that it runs in onnxruntime.",
        )

    def _probe(self, shape: Shape) -> Probe:
        examples = self._examples(shape)
        try:
            return probe(self._model, self._input, examples[0], self._output)
        except ProbeError as error:
            batch = (self._dims[0] or 1) if len(shape) > 1 and shape[0] == 1 else 1
            if not 1 < batch <= min(_MAX_BATCH, MAX_VALUES // examples.size):
                raise
            # The last window differs from the rest, to show if windows are mixed up.
            windows = np.concatenate([*[examples[0]] * (batch - 1), examples[1]])
            try:
                return probe_singly(self._model, self._input, windows, self._output)
            except ProbeError:
                raise error from None

    def _layouts(self, rows: int, channels: int) -> Iterator[tuple[Shape, bool]]:
        """Each input shape that could hold one window, likeliest first."""
        # Where both orders fit, a convolution that reads the input settles it.
        readers = {n.op_type for n in self._model.graph.node if self._input in n.input}
        orders = [True, False] if "Conv" in readers else [False, True]
        single = [1, *self._dims[1:]] if len(self._dims) > 1 else self._dims
        for dims in [single] if single == self._dims else [single, self._dims]:
            for shape in _fillings(dims, rows, channels):
                sizes = [size for size in shape if size != 1] or [1]
                fits = {
                    True: sizes[0] == channels,
                    False: sizes[-1] == channels or len(sizes) == 1 or channels == 1,
                }
                if first := [order for order in orders if fits[order]]:
                    yield shape, first[0]

    def _examples(self, shape: Shape) -> np.ndarray:
        random = np.random.default_rng(0)
        values = (
            random.normal(size=(2, *shape))
            if self.dtype.kind == "f"
            else random.integers(0, 2, (2, *shape))
        )
        return values.astype(self.dtype)

    def _verify(self, imported: ImportedModel, rows: int, channels: int) -> None:
        source, windows = imported.probe, placeholder("windows", [BATCH, rows, channels])
        examples = self._examples(source.values[source.input].shape)
        expected = np.stack(
            [source.values[source.output], run(source.model, {source.input: examples[1]})[0]]
        )
        [y] = for_inference([lift(source, ops.cast(windows, self.dtype))])
        model = export_header([y])[0]
        model.graph.CopyFrom(export_graph("model", [windows], {"%result": y}))
        model.graph.initializer.extend(
            numpy_helper.from_array(x.node["value"], x.node["name"]) for x in weights_of([y])
        )
        [found] = run(model, {"windows": examples.reshape(2, rows, channels).astype(np.float32)})
        tolerance = 1e-3 * np.abs(np.nan_to_num(expected)).max(initial=1e-3)
        if found.size != expected.size or not np.allclose(
            found.ravel(), expected.ravel(), 0, tolerance, equal_nan=True
        ):
            raise ProbeError("rebuilt for a batch, it gives other answers; is it random?")


def _fillings(dims: _Dims, rows: int, channels: int) -> list[Shape]:
    """The ways to size the free axes so that the shape holds exactly one window."""
    shapes: list[Shape] = [()]
    for size in dims[:8]:
        choices = [size] if size else dict.fromkeys([rows, channels, rows * channels, 1])
        shapes = [
            (*shape, n)
            for shape in shapes
            for n in choices
            if rows * channels % (math.prod(shape) * n) == 0
        ]
    return [
        shape for shape in shapes if math.prod(shape) == rows * channels and len(shape) == len(dims)
    ]
