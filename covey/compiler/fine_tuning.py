"""Starts a job from a pre-trained release: its architecture, its units, and all but its head."""

from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np
from msgspec.structs import replace

from covey.errors import InputError
from covey.graph.importer.reading import read_model, stored_tensors
from covey.graph.objective import Network
from covey.graph.tensor import Node, Tensor, describe, rewrite, weight
from covey.job import Job
from covey.profile import Profile
from covey.tasks.pretrain import ENCODER, Encoder, head_of


@dataclass(frozen=True)
class Pretrained:
    """A pre-trained release, as read from the file that `model.start` names."""

    path: Path
    encoder: Encoder
    tensors: dict[str, np.ndarray]

    @classmethod
    def read(cls, job: Job) -> "Pretrained":
        path = Path(job.model.start or "")
        model = read_model(path)
        said = {entry.key: entry.value for entry in model.metadata_props}.get(ENCODER, "")
        try:
            encoder = msgspec.json.decode(said, type=Encoder)
            sound = len(encoder.channels) == len(encoder.mean) == len(encoder.scale)
        except msgspec.DecodeError:
            sound = False
        if not sound or min(encoder.scale, default=0) <= 0:
            raise InputError(
                f'{path} is not the release of a job with task = "pretrain" (model.start)',
                "To go on training any other ONNX file, give it as model.architecture.",
            )
        if encoder.channels != job.data.channels:
            raise InputError(
                f"{path} was pre-trained on other channels: {', '.join(encoder.channels):.300}",
                "List those in data.channels, in that order. data.aliases can rename columns.",
            )
        return cls(path, encoder, stored_tensors(model.graph))

    def architecture_for(self, job: Job, default: str) -> Job:
        """The job, with the release's architecture and options wherever it names none."""
        name = self.encoder.architecture or default
        if not job.model.architecture and name.lower().endswith((".py", ".onnx")):
            raise InputError(
                f"{self.path} was built by {name}, which it does not hold",
                "Give that file as model.architecture too.",
            )
        own = job.model.architecture or name
        options = (self.encoder.options if Path(own).name == name else {}) | job.model.options
        return replace(job, model=replace(job.model, architecture=own, options=options))

    def units(self, profile: Profile) -> Profile:
        return replace(profile, mean=self.encoder.mean, scale=self.encoder.scale)

    def under_new_head(self, network: Network) -> Network:
        def started(x: Tensor, outputs: int) -> Tensor:
            head = head_of(network, x)

            def carry(node: Node, _: list[Tensor]) -> Tensor | None:
                if node.op != "Weight" or node["name"] in head:
                    return None
                value = self._value(node["name"], node.outputs[0].shape)
                return weight(node["name"], value.shape, node["role"], value=value)

            return rewrite([network(x, outputs)], carry)[0]

        return started

    def _value(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        value = self.tensors.get(name)
        if value is None or value.shape != shape:
            has = "no such tensor" if value is None else describe(value.shape)
            raise InputError(
                f'the model needs "{name}" as {describe(shape)}, and {self.path} has {has}',
                "Use the data.window, model.architecture and model.options that pre-trained it.",
            )
        if value.dtype != np.float32 or not np.isfinite(value).all():
            raise InputError(f'"{name}" in {self.path} is damaged', "Export the release again.")
        return value
