"""Defaults that depend on another key. What the job file sets always wins."""

from collections.abc import Mapping
from typing import Any

IMPLIED: dict[tuple[str, str], dict[str, Any]] = {
    ("model.task", "cluster"): {"train.rounds": 40, "release.every": 40},
    ("train.method", "ridge"): {"model.architecture": "linear", "train.rounds": 1},
    ("train.method", "gradient"): {"optimiser.clip": 0},
    ("aggregate.optimiser", "adam"): {"aggregate.rate": 0.01},
    ("aggregate.optimiser", "yogi"): {"aggregate.rate": 0.01},
    ("aggregate.mode", "async"): {"aggregate.momentum": 0.5},
    ("aggregate.rule", "consensus"): {"aggregate.cap": 2},
    ("aggregate.rule", "median"): {"aggregate.cap": 1.5},
    ("aggregate.rule", "trimmed_mean"): {"aggregate.cap": 1.5},
}


def with_implied(table: Mapping[str, Any]) -> dict[str, Any]:
    filled = {name: dict(v) if isinstance(v, Mapping) else v for name, v in table.items()}
    for (cause, value), defaults in IMPLIED.items():
        section, key = cause.split(".")
        if isinstance(filled.get(section), dict) and filled[section].get(key) == value:
            for name, default in defaults.items():
                section, key = name.split(".")
                if isinstance(filled.setdefault(section, {}), dict):
                    filled[section].setdefault(key, default)
    return filled
