"""Reads a job file, applies `--set`, and turns every fault into a message with its fix."""

import math
import re
import unicodedata
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import msgspec
from msgspec import inspect

from covey.algorithms import ALGORITHMS, methods
from covey.combinations import check_combination
from covey.edge_file import read_edges
from covey.errors import InputError, did_you_mean
from covey.job.data import Data
from covey.job.schema import Job
from covey.job.toml_file import read_table, read_value
from covey.job.traits import Trait
from covey.sources import SOURCES
from covey.tasks import TASKS

FILE_KEYS = (
    ("model", "architecture"),
    ("model", "start"),
    ("model", "backbone"),
    ("aggregate", "rule"),
    ("graph", "edges"),
    ("graph", "names"),
)
"""The keys that may name a file."""


_IMPLIED_BY_MODELS: dict[tuple[str, str], Mapping[str, object]] = {
    **{
        ("model.architecture", name): {"train.method": "ridge", "train.warm_start": True}
        for name in ("features", "cepstra", "probe")
    },
    ("model.architecture", "seasonal"): {"train.method": "ridge"},
}
_GRAPH = "graph"
_OF_STEPS = "optimiser.", "aggregate.", "augment.", "train.steps", "train.epochs", "model.loss"
_PLAIN_MERGING = ("aggregate.mode", "sync"), ("aggregate.rule", "mean")
_IMPLIED_BY_MERGING: dict[tuple[str, str], Mapping[str, object]] = {
    ("aggregate.optimiser", "adam"): {"aggregate.rate": 0.01},
    ("aggregate.optimiser", "yogi"): {"aggregate.rate": 0.01},
    ("aggregate.mode", "async"): {
        "aggregate.momentum": 0,
        "train.rounds": 300,
        "release.every": 50,
    },
    ("aggregate.rule", "consensus"): {"aggregate.cap": 2},
    ("aggregate.rule", "median"): {"aggregate.cap": 1.5},
    ("aggregate.rule", "trimmed_mean"): {"aggregate.cap": 1.5},
}


def row_names() -> dict[str, list[str]]:
    """The choices for each key that names a row of a table."""
    return {"data.source": list(SOURCES), "model.task": list(TASKS), "train.method": methods()}


def row_named(key: str, typed: str, source: str = "") -> str:
    """The choice for such a key, as its table spells it."""
    if (word := _folded(typed)) not in (names := row_names()[key]):
        cause = f"{key} = {typed!r:.80}: not a choice"
        raise InputError(f"{source}: {cause}" if source else cause, _choose_from(names, typed))
    return word


def _folded(word: str) -> str:
    return unicodedata.normalize("NFKC", word).strip().lower()


def implied_defaults() -> dict[tuple[str, str], Mapping[str, object]]:
    """Defaults that follow from a key's value. What the job file sets always wins."""
    tasks = {("model.task", name): row.implied for name, row in TASKS.items()}
    algorithms = {("train.method", name): row.implied for name, row in ALGORITHMS.items()}
    every = tasks | _IMPLIED_BY_MODELS | algorithms | _IMPLIED_BY_MERGING
    return {cause: defaults for cause, defaults in every.items() if defaults}


def load_job(path: Path, settings: Iterable[str] = ()) -> Job:
    """The job in a TOML file. Files that it names are found relative to its folder."""
    settings = tuple(settings)
    table, typed = with_settings(read_table(path), settings), with_settings({}, settings)
    for name, key in FILE_KEYS:
        file = section.get(key) if isinstance(section := table.get(name), Mapping) else None
        always = key not in ("architecture", "rule")
        if file and isinstance(file, str) and (always or file.lower().endswith((".py", ".onnx"))):
            # A path after --set is first looked for where it was typed.
            here = key in typed.get(name, {}) and Path(file).exists()
            found = Path(file) if here else path.parent / file
            table = _with_value(table, [name, key], str(found.resolve()))
    return parse_job(table, source=str(path))


def named_files(job: Job) -> dict[tuple[str, str], Path]:
    """The .py and .onnx files that the job names, and its graph's, by section and key."""
    values = {(name, key): getattr(getattr(job, name), key) or "" for name, key in FILE_KEYS}
    return {
        (name, key): Path(file)
        for (name, key), file in values.items()
        if file.lower().endswith((".py", ".onnx")) or (file and name == _GRAPH)
    }


def parse_job(table: Mapping[str, Any], settings: Iterable[str] = (), source: str = "job") -> Job:
    """The job in a table of plain values, after `section.key=value` overrides."""
    table = _with_rows_keys(with_settings(table, settings), source)
    schema = inspect.type_info(Job)
    _check_keys(table, schema, "", source)
    table = _with_edges(table)
    try:
        job = msgspec.convert(_with_implied(_with_choices(table, schema)), Job, strict=False)
        check_combination(job)
        return job
    except msgspec.ValidationError as error:
        raise _explain(str(error), table, schema, source) from None
    except InputError as error:
        raise InputError(f"{source}: {error.cause}", error.fix) from None


def reading_settings(settings: Iterable[str] = ()) -> Data:
    """`--set data.key=value` for commands that read logs before there is a job.

    Settings that have no bearing on reading are left for the job to check.
    """
    table = {"name": "-", "data": {"channels": [""]}, "model": {"task": "anomaly"}}
    about_data = [setting for setting in settings if setting.lstrip().startswith("data.")]
    reading = [setting for setting in about_data if "held_out" not in setting.partition("=")[0]]
    return parse_job(table, reading, source="--set").data


def with_settings(table: Mapping[str, Any], settings: Iterable[str]) -> dict[str, Any]:
    """A copy of a job's table, after `section.key=value` overrides."""
    changed = dict(table)
    for setting in settings:
        changed = _apply(changed, setting)
    return changed


def _apply(table: dict[str, Any], setting: str) -> dict[str, Any]:
    key, equals, text = setting.partition("=")
    if not equals or not key.strip():
        raise InputError(
            f"--set {setting} has no value", "Write section.key=value, as in train.rounds=20."
        )
    return _with_value(table, key.strip().split("."), read_value(text))


def _with_value(table: Any, keys: list[str], value: Any) -> dict[str, Any]:
    table = dict(table) if isinstance(table, Mapping) else {}
    first, *rest = keys
    table[first] = _with_value(table.get(first), rest, value) if rest else value
    return table


def _bare(kind: inspect.Type) -> inspect.Type:
    return _bare(kind.type) if isinstance(kind, inspect.Metadata) else kind


def _all_keys(kind: inspect.Type, prefix: str = "") -> dict[str, inspect.Type]:
    keys: dict[str, inspect.Type] = {}
    if isinstance(struct := _bare(kind), inspect.StructType):
        for field in struct.fields:
            keys[prefix + field.encode_name] = field.type
            keys |= _all_keys(field.type, f"{prefix}{field.encode_name}.")
    return keys


def _check_keys(value: Any, kind: inspect.Type, place: str, source: str) -> None:
    if isinstance(value, float) and not math.isfinite(value):
        raise InputError(f"{source}: {place[:-1]} is {value}", "Give it a finite number.")
    struct = _bare(kind)
    if not isinstance(struct, inspect.StructType) or not isinstance(value, Mapping):
        return
    fields = {field.encode_name: field for field in struct.fields}
    for key, inner in value.items():
        if key not in fields:
            homes = [k for k in _all_keys(inspect.type_info(Job)) if k.endswith(f".{key}")]
            hint = f' Did you mean "{homes[0]}"?' if homes else did_you_mean(key, fields)
            raise InputError(
                f'{source} has an unknown key "{place}{key}"',
                f"The keys there are: {', '.join(fields)}.{hint}",
            )
        _check_keys(inner, fields[key].type, f"{place}{key}.", source)
    for key, field in fields.items():
        if field.required and key not in value:
            raise InputError(
                f'{source} lacks "{place}{key}"',
                "A job needs name, data.channels and model.task. `covey init DIR` writes one.",
            )


def _asks_for_steps(table: Mapping[str, Any]) -> bool:
    """Whether a key needs gradient rounds, in a job whose model would otherwise imply none."""
    given = {
        f"{name}.{key}": value
        for name, section in table.items()
        if isinstance(section, Mapping)
        for key, value in section.items()
    }
    chosen = [key for key, value in given.items() if (key, value) not in _PLAIN_MERGING]
    solved = any(given.get(key) == value for key, value in _IMPLIED_BY_MODELS)
    return solved and any(key.startswith(_OF_STEPS) and key != "optimiser.l2" for key in chosen)


def _with_rows_keys(table: dict[str, Any], place: str) -> dict[str, Any]:
    """With what its source and its task make of it. The other defaults may follow from those."""
    data, model = table.get("data"), table.get("model")
    if not (isinstance(data, Mapping) and isinstance(model, Mapping)):
        return table
    source = SOURCES[row_named("data.source", str(data.get("source", "table")), place)]
    task = TASKS[row_named("model.task", str(model.get("task", "anomaly")), place)]
    keys = source.defaults(data, Trait.LABELS in task.gives) | task.defaults(table)
    for key, value in keys.items():
        section, name = key.split(".")
        table = table | {section: {name: value, **table[section]}}
    return table


def _with_edges(table: dict[str, Any]) -> dict[str, Any]:
    """The job carries them, so that no core needs the file."""
    graph = table.get(_GRAPH)
    if not isinstance(graph, Mapping) or graph.get("links") or not graph.get("edges"):
        return table
    names = Path(str(graph["names"])) if graph.get("names") else None
    return _with_value(table, [_GRAPH, "links"], read_edges(Path(str(graph["edges"])), names))


def _with_implied(table: Mapping[str, Any]) -> dict[str, Any]:
    filled = {name: dict(v) if isinstance(v, Mapping) else v for name, v in table.items()}
    model = filled.get("model")
    if isinstance(model, dict) and str(model.get("architecture")).lower().endswith(".onnx"):
        model.setdefault("normalise", None)  # Whether true will do depends on the file's weights.
    asked = [name for name, row in ALGORITHMS.items() if row.is_asked_for(filled)]
    asked += ["local"] * _asks_for_steps(filled)
    if asked and isinstance(filled.setdefault("train", {}), dict):
        filled["train"].setdefault("method", asked[0])
    for (cause, value), defaults in implied_defaults().items():
        section, key = cause.split(".")
        if isinstance(filled.get(section), dict) and filled[section].get(key) == value:
            for name, default in defaults.items():
                section, key = name.split(".")
                if isinstance(default, Mapping):
                    default = (
                        default.get(str(model.get("task"))) if isinstance(model, dict) else None
                    )
                if default is not None and isinstance(filled.setdefault(section, {}), dict):
                    filled[section].setdefault(key, default)
    return filled


def _with_choices(value: Any, kind: inspect.Type, place: str = "") -> Any:
    """The value, with each choice such as "Classify" spelt as the schema spells it."""
    bare = _bare(kind)
    if isinstance(bare, inspect.StructType) and isinstance(value, Mapping):
        kinds = {field.encode_name: field.type for field in bare.fields}
        return {
            key: _with_choices(inner, kinds[key], f"{place}.{key}") for key, inner in value.items()
        }
    if isinstance(value, str) and place[1:] in row_names():
        return row_named(place[1:], value)
    word = _folded(value) if isinstance(value, str) else None
    options = map(_bare, bare.types) if isinstance(bare, inspect.UnionType) else (bare,)
    chosen = any(isinstance(o, inspect.LiteralType) and word in o.values for o in options)
    return word if word and chosen else value


def _choose_from(choices: list[str], typed: object) -> str:
    return f"Choose one of: {', '.join(choices)}.{did_you_mean(str(typed), choices)}"


def _explain(message: str, table: Any, schema: inspect.Type, source: str) -> InputError:
    cause, _, place = message.partition(" - at `$.")
    key = re.split(r"[\[`]", place)[0]
    kind = _all_keys(schema).get(key)
    if kind is None:
        return InputError(f"{source}: {message}", "See docs/job-file.md for each key.")
    value = table
    for part in key.split("."):
        value = value[part]
    about = kind.extra_json_schema if isinstance(kind, inspect.Metadata) else None
    fix = (about or {}).get("description", "See docs/job-file.md for each key.")
    bare = _bare(kind)
    for option in bare.types if isinstance(bare, inspect.UnionType) else (bare,):
        if isinstance(option, inspect.LiteralType) and "enum" in cause:
            cause, fix = "not a choice", _choose_from(list(map(str, option.values)), value)
    cause = cause.replace("`", "").replace(" | null", "")
    return InputError(f"{source}: {key} = {value!r:.80}: {cause[0].lower()}{cause[1:]}", fix)
