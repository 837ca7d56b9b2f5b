"""Each conversion from end to end, with what the result costs and what it has lost."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from covey.datasets import open_dataset
from covey.errors import CoveyError
from covey.evaluation import evaluate, job_of
from covey.formats import int8
from covey.formats.c.file import write_c
from covey.formats.trace import Footprint, Trace
from covey.predictor import Predictor
from covey.queries.ranges import peak_sums, ranges_from
from covey.tasks.task import Metrics

_NOTED_LOSS = 0.01
Ranges = tuple[dict[str, tuple[float, float]], str]
"""By tensor, and where they are from."""


@dataclass
class Converted:
    """A model in its new format."""

    content: bytes
    footprint: Footprint | None = None
    ranges_from: str | None = None
    before: Metrics = field(default_factory=dict)
    after: Metrics = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    @property
    def accuracy_lost(self) -> float | None:
        known = "accuracy" in self.after
        return self.before["accuracy"] - self.after["accuracy"] if known else None

    def facts(self) -> dict[str, Any]:
        """For `--json`."""
        return {
            "bytes": len(self.content),
            **(msgspec.structs.asdict(self.footprint) if self.footprint else {}),
            "ranges_from": self.ranges_from,
            "accuracy_lost": self.accuracy_lost,
            "metrics": self.after,
            "float_metrics": self.before,
            "notes": self.notes,
        }


def to_c(model: bytes, name: str, stem: str) -> Converted:
    return Converted(*write_c(Trace(model, name), stem))


def to_int8(model: bytes, name: str, source: Path | Callable[[list[str]], Ranges]) -> Converted:
    """`source` is a folder of logs, or asks a fleet. If that can't answer, only weights shrink."""
    trace, made = Trace(model, name), Converted(b"")
    tensors, ranges = int8.activations(trace), {}
    if isinstance(source, Path):
        job = job_of(original := Predictor(model, name))
        dataset = open_dataset(source, job, held_out=0)
        sums = peak_sums(model, tensors, job, dataset.train)
        ranges, made.ranges_from = ranges_from(sums, tensors), str(source)
        made.notes += dataset.notes
    else:
        try:
            ranges, made.ranges_from = source(tensors)
        except CoveyError as error:
            made.notes.append(f"only the weights are int8, as there are no ranges: {error.cause}")
        made.notes.append("the loss is not measured. Give --data, or let `covey propose` judge it")
    made.content = int8.quantise(trace, ranges)
    made.footprint = Trace(made.content, name).footprint()
    if isinstance(source, Path):
        made.before = evaluate(original, job, dataset.train)
        made.after = evaluate(Predictor(made.content, name), job, dataset.train)
        if (made.accuracy_lost or 0) > _NOTED_LOSS:
            made.notes.append("int8 costs this model over a point of accuracy. Prefer float32")
    return made
