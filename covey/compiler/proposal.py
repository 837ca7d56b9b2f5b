"""Fits a finished ONNX model to a job, so that it can be judged and served as a trained one is.

Its graph is kept as it is, with a few nodes on either side: the job's windows go in, and its first
output is what the job's own model gives.
"""

import json
from collections.abc import Sequence

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from covey.classes import class_numbers
from covey.compiler.trial import TrialRun, run_trial
from covey.errors import InputError
from covey.graph.importer.class_names import class_lists
from covey.graph.importer.layouts import CHANNELS_LAST, layout_question, layouts, shown
from covey.job import Job
from covey.logs.names import listed
from covey.plan import Plan, render_model
from covey.predictor import MEMORY
from covey.revision import Revision, encode_data, pack_revision
from covey.wire.fields import MAX_PROPOSAL_BYTES

_INNER = "proposed."
_NUMBERS = TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16
_NO_WEIGHTS = np.zeros(0, np.float32)


def fit_proposal(
    content: bytes, name: str, job: Job, own: Revision, own_model: bytes
) -> tuple[bytes, TrialRun]:
    """A packed revision, and what a window costs. `own_model` is a file of the job's `own`."""
    model, wanted = _load(content, name), onnx.load_from_string(own_model).graph.output[0]
    shape, classes = _shape(wanted)[1:], own.profile.classes
    _check_metadata(model, name, job)
    is_release = any(each.key == "covey.profile" for each in model.metadata_props)
    columns = _class_columns(model, name, classes, is_release)
    del model.metadata_props[:]
    model = onnx.compose.add_prefix(model, _INNER, rename_functions=False)
    graph = model.graph
    _take_windows(graph, name, job, CHANNELS_LAST if is_release else job.model.layout)
    result = _append(graph, "Cast", _result(graph, name, bool(classes)), to=TensorProto.FLOAT)

    def plan(output: str, metadata: dict[str, str]) -> Plan:
        whole = onnx.ModelProto()
        whole.CopyFrom(model)
        whole.graph.node.append(helper.make_node("Identity", [output], [wanted.name]))
        whole.graph.output.append(
            helper.make_tensor_value_info(wanted.name, TensorProto.FLOAT, ["batch", *shape])
        )
        release = whole.graph.SerializeToString()
        whole.ClearField("graph")
        metadata = own.plan.metadata | metadata | {"covey.data": encode_data(job.data)}
        return Plan((), None, "", whole.SerializeToString(), b"", release, b"", metadata)

    trial = run_trial(render_model(plan(result, {}), _NO_WEIGHTS, {}), name, job, own.profile)
    if trial.values != np.prod(shape):
        meaning = f"one for each class: {listed(classes)}" if classes else "as its own model does"
        raise InputError(
            f"{name} gives {trial.values} value(s) for a window",
            f"The job needs {int(np.prod(shape))}, {meaning}.",
        )
    result = _append(graph, "Reshape", result, _constant(graph, [-1, *shape]))
    if classes:
        result = _append(graph, "Gather", result, _constant(graph, columns), axis=1)
        result = result if trial.probabilities else _append(graph, "Softmax", result, axis=1)
    return pack_revision(plan(result, {MEMORY: f"{trial.megabytes:.0f}"}), own.profile), trial


def load_whole(content: bytes, name: str) -> onnx.ModelProto:
    """A model that is all in these bytes."""
    try:
        model = onnx.load_from_string(content)
    except Exception:  # Protobuf's errors share no other base.
        model = onnx.ModelProto()
    if not (model.graph.node and model.graph.input and model.graph.output):
        raise InputError(f"{name} is not a whole ONNX model", "Export it again, as one .onnx file.")
    if any(each.data_location == TensorProto.EXTERNAL for each in model.graph.initializer):
        raise InputError(f"{name} keeps its weights in another file", "Export it as a single file.")
    return model


def _load(content: bytes, name: str) -> onnx.ModelProto:
    if len(content) > MAX_PROPOSAL_BYTES:
        raise InputError(
            f"{name} is over {MAX_PROPOSAL_BYTES >> 20} MiB", "Propose a smaller model."
        )
    model = load_whole(content, name)
    if not any(each.domain in ("", "ai.onnx") for each in model.opset_import):
        model.opset_import.append(helper.make_opsetid("", 13))
    model.ir_version = max(model.ir_version, 4)
    return model


def _check_metadata(model: onnx.ModelProto, name: str, job: Job) -> None:
    said = {each.key: each.value for each in model.metadata_props}
    if (channels := said.get("covey.channels")) not in (None, json.dumps(job.data.channels)):
        raise InputError(
            f"{name} reads the channels {channels:.200}",
            f"The job's are {listed(job.data.channels)}, in that order.",
        )


def _class_columns(
    model: onnx.ModelProto, name: str, classes: Sequence[str], is_release: bool
) -> list[int]:
    """Where each of the job's classes is among its outputs."""
    lists = class_lists(model)
    for names in lists:
        if sorted(columns := class_numbers(classes, names)) == list(range(len(names))):
            return columns
    for names in lists:
        # Numbers may stand for names that were lost, and a list of another size for anything.
        numbered = all(x.lstrip("-").isdigit() for x in names)
        if classes and (is_release or (len(names) == len(classes) and not numbered)):
            raise InputError(
                f"{name} has the classes {listed(names)}",
                f"The job's are {listed(classes)}. To change those, set model.classes and apply "
                "it.",
            )
    return list(range(len(classes)))


def _shape(value: onnx.ValueInfoProto) -> list[int]:
    """0 for a size that is left open."""
    return [max(0, each.dim_value) for each in value.type.tensor_type.shape.dim]


def _take_windows(graph: onnx.GraphProto, name: str, job: Job, stated: str | None) -> None:
    """`stated` is the layout to take if the input's sizes allow both."""
    weights = {each.name for each in graph.initializer}
    inputs = [each for each in graph.input if each.name not in weights]
    window, channels = job.data.window, len(job.data.channels)
    kind = inputs[0].type.tensor_type.elem_type if len(inputs) == 1 else 0
    sizes = _shape(inputs[0])[1:] if kind in _NUMBERS else []
    possible = layouts([1, *sizes], window, channels) if sizes else []
    if not possible:
        raise InputError(
            f"{name} takes {' and '.join(shown(_shape(x)) for x in inputs) or 'no input'}",
            f"The job gives one input of numbers, [batch, {window}, {channels}]: rows, then "
            f"channels, in sensor units. It may take that flat: [batch, {window * channels}].",
        )
    if any(map(possible[0].contradicts, possible)):
        if stated is None:
            raise layout_question(name, _shape(inputs[0]))
        possible = layouts([1, *sizes], window, channels, stated)
    inner, before, x = inputs[0].name, onnx.GraphProto(name="before"), "windows"
    if possible[0].channels_first:
        x = _append(before, "Transpose", x, perm=[0, 2, 1])
    x = _append(before, "Reshape", x, _constant(graph, [-1, *possible[0].shape[1:]]))
    nodes = [*before.node, helper.make_node("Cast", [x], [inner], to=kind), *graph.node]
    copies = [onnx.NodeProto.FromString(each.SerializeToString()) for each in nodes]
    del graph.node[:], graph.input[:], graph.value_info[:]
    graph.node.extend(copies)
    graph.input.append(
        helper.make_tensor_value_info("windows", TensorProto.FLOAT, ["batch", window, channels])
    )


def _result(graph: onnx.GraphProto, name: str, classifies: bool) -> str:
    """Its first output of numbers. scikit-learn gives the label first, and then a map."""
    maps = {node.output[0]: node for node in graph.node if node.op_type == "ZipMap"}
    found = [
        maps[each.name].input[0] if each.name in maps else each.name
        for each in graph.output
        if each.name in maps or each.type.tensor_type.elem_type in _NUMBERS
    ]
    if not found:
        wanted = "a probability for each class" if classifies else "numbers"
        raise InputError(
            f"{name} has no output of numbers", f"Export it so that it gives {wanted}."
        )
    for node in maps.values():
        graph.node.remove(node)
    del graph.output[:]
    return found[0]


def _append(graph: onnx.GraphProto, op: str, *inputs: str, **attributes: object) -> str:
    output = f"covey.{graph.name}.{len(graph.node)}"
    graph.node.append(helper.make_node(op, inputs, [output], **attributes))  # type: ignore[arg-type]
    return output


def _constant(graph: onnx.GraphProto, values: Sequence[int]) -> str:
    name = f"covey.constant.{len(graph.initializer)}"
    graph.initializer.append(numpy_helper.from_array(np.array(values, np.int64), name))
    return name
