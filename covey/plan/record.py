"""The plan as it crosses the wire, and the ONNX files that its pieces are joined into.

A file has the same bytes on every machine. Protocol buffers concatenate: fields written after a
message belong to it. So adding weights and metadata takes a few field numbers from `onnx.proto`,
and no `onnx` package.
"""

import itertools
import json
import math
from collections.abc import Iterable, Mapping
from typing import Literal

import msgspec
import numpy as np

from covey.plan.protobuf import bytes_field, initializer


class TensorSpec(msgspec.Struct, frozen=True, array_like=True):
    """One tensor of the flat weights."""

    name: str
    shape: tuple[int, ...]
    role: Literal["trained", "statistic"]
    centre: float = 0.0
    spread: float = 0.0
    """In a seeded plan, the first values are uniform within `spread` of `centre`."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Head(msgspec.Struct, frozen=True, array_like=True):
    """The names of the tensors that ridge regression solves.

    The outputs are (features × exp(log_gain) + shift) @ weight + bias, or with no `shift`,
    features @ weight + bias.
    """

    weight: str
    bias: str
    log_gain: str = ""
    shift: str = ""
    scaled: bool = True
    """Whether the penalty is on the weights of standardised features."""


class Plan(msgspec.Struct, frozen=True, array_like=True, omit_defaults=True):
    """Two ONNX graphs, in pieces that `render` joins into files.

    The step maps `windows`, `targets`, `rate`, `weights` and optimiser state to `loss` and, for
    each input that it updates, an output `next_<input>`.
    """

    tensors: tuple[TensorSpec, ...]
    """In flat order: the trained tensors, then the running statistics."""
    seed: int | None
    """Of the first weights; `None` if they came from a file."""
    min_onnxruntime: str
    header: bytes
    """A ModelProto with no graph."""
    step: bytes
    """A GraphProto: one step of training."""
    release: bytes
    """A GraphProto: the model, with no values for its weights."""
    frozen: bytes
    """A GraphProto of the initializers that both graphs use."""
    metadata: dict[str, str]
    head: Head | None = None
    front_end: bool = False
    """Whether the release has `features` that no round changes. The step takes them as an input."""
    forward: bytes = b""
    """Of a split model: a GraphProto that gives a half's `result`. See `covey.plan.halves`."""

    @property
    def size(self) -> int:
        return sum(tensor.size for tensor in self.tensors)

    def places(self) -> dict[str, slice]:
        """Each tensor's part of the flat weights."""
        ends = itertools.accumulate(tensor.size for tensor in self.tensors)
        return {x.name: slice(end - x.size, end) for x, end in zip(self.tensors, ends, strict=True)}


BAND = "covey.band"
"""In metadata, and as a tensor: each quantile's distance from the forecast, in spreads."""
MODEL_GRAPH, _MODEL_METADATA = 7, 14
_ENTRY_KEY, _ENTRY_VALUE = 1, 2
_GRAPH_OUTPUT, _VALUE_NAME = 12, 1


def render_model(plan: Plan, weights: np.ndarray, metadata: Mapping[str, str]) -> bytes:
    """A release: one self-contained ONNX file."""
    if weights.shape != (plan.size,):
        raise ValueError(f"the plan has {plan.size} weights, not {weights.shape}")
    graph, places = [plan.release, plan.frozen], plan.places()
    graph += [initializer(x.name, x.shape, weights[places[x.name]]) for x in plan.tensors]
    if band := (metadata := {**plan.metadata, **metadata}).get(BAND):
        distances = np.array(json.loads(band))
        graph.append(initializer(BAND, distances.shape, distances))
    model = [plan.header, bytes_field(MODEL_GRAPH, b"".join(graph))]
    for key, value in sorted(metadata.items()):
        entry = bytes_field(_ENTRY_KEY, key.encode()) + bytes_field(_ENTRY_VALUE, value.encode())
        model.append(bytes_field(_MODEL_METADATA, entry))
    return b"".join(model)


def with_outputs(model: bytes, tensors: Iterable[str]) -> bytes:
    """The model, with those inner tensors as further outputs."""
    outputs = (bytes_field(_GRAPH_OUTPUT, bytes_field(_VALUE_NAME, x.encode())) for x in tensors)
    return model + bytes_field(MODEL_GRAPH, b"".join(outputs))


def render_step(plan: Plan, graph: bytes = b"") -> bytes:
    """One step of training, or else that graph of the plan's, as an ONNX file."""
    return plan.header + bytes_field(MODEL_GRAPH, (graph or plan.step) + plan.frozen)
