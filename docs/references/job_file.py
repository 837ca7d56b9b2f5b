"""job-file.md, from the job's types."""

import json

from msgspec import NODEFAULT, inspect, structs

from aggregator.console.routes import field_notes
from covey.job import Job
from covey.job_file import implied_defaults, row_names
from docs.references.records import about, table
from simulations.fleet.scenario import LINKS, Conditions

OPENING = """\
# The job file

A job is one TOML file. It needs only `name`, `data.channels`, `model.task` and, for `classify` and
`regress`, `data.target`. `covey init DIR` writes one from real logs, and `--set section.key=value`
overrides a key wherever a job is taken. An unknown key is an error. Beside `name`, `devices` says
[which devices get the job](releases.md#several-jobs).

```toml
name = "activity"

[data]
channels = ["ax", "ay", "az", "gx", "gy", "gz"]
target = "activity"
window = 128

[model]
task = "classify"
```

This page is written by `make references`.
"""


def _choices(kind: inspect.Type) -> list[object]:
    if isinstance(kind, inspect.Metadata):
        return _choices(kind.type)
    if isinstance(kind, inspect.UnionType):
        return [choice for option in kind.types for choice in _choices(option)]
    return list(kind.values) if isinstance(kind, inspect.LiteralType) else []


def _row(section: str, field: inspect.Field) -> str:
    assert isinstance(field.type, inspect.Metadata) and field.type.extra_json_schema
    said = field.type.extra_json_schema["description"]
    choices = row_names().get(f"{section}.{field.name}") or _choices(field.type)
    unnamed = [each for each in choices if str(each) not in said]
    if len(unnamed) > 1:
        said += f" One of {', '.join(f'`{each}`' for each in choices)}."
    plain = field.default not in (None, NODEFAULT, ())
    default = "required" if field.required else f"`{json.dumps(field.default)}`" if plain else ""
    said = said.replace("|", r"\|")
    return f"| `{field.encode_name}` | {default} | {said} |"


def _scenario() -> list[str]:
    notes, usual = field_notes(Conditions), structs.asdict(Conditions()) | {"link": "ideal"}
    keys = ((f"`{key}`", f"`{json.dumps(value)}`", notes[key]) for key, value in usual.items())
    links = (
        (f"`{name}`", *(f"{x:g}" for x in structs.astuple(link))) for name, link in LINKS.items()
    )
    return [
        f"\n## A scenario file\n\n{about(Conditions)} Each `[[group]]`, of up to 100,",
        "overrides them for a `share` of the fleet, or for `devices` by name.\n",
        table(("Key", "Default", "Meaning"), keys),
        "The named links are round figures, and not measurements.\n",
        table(("Link", "`latency`, s", "`up_kbps`", "`down_kbps`", "`loss`"), links),
    ]


def reference() -> str:
    job, lines = inspect.type_info(Job), [OPENING]
    assert isinstance(job, inspect.StructType)
    for section in job.fields:
        if isinstance(section.type, inspect.StructType):
            lines += [f"## [{section.name}]\n", "| Key | Default | Meaning |", "|---|---|---|"]
            lines += [*(_row(section.name, each) for each in section.type.fields), ""]
    lines += ["## Defaults that follow from a choice\n", "| With | The default is |", "|---|---|"]
    for (key, value), defaults in implied_defaults().items():
        implied = ", ".join(f"`{name} = {json.dumps(each)}`" for name, each in defaults.items())
        lines.append(f"| `{key} = {json.dumps(value)}` | {implied} |")
    lines.append(
        '\nWith `features`, a key that needs gradient rounds makes the default method `"local"`.'
    )
    return "\n".join([*lines, *_scenario()])
