"""What a task tells a dataset about its targets."""

from dataclasses import dataclass
from typing import Literal

from covey.data.rows import Target


@dataclass(frozen=True)
class Targets:
    kind: Target
    horizon: int = 0
    hold_out: Literal["class", "file", "whole"] = "file"
