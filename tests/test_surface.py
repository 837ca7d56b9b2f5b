"""Everything that is promised for good. `python -m tests.test_surface` prints it."""

import ast
import inspect
import re
import runpy
import typing
from pathlib import Path

import click
import msgspec
import onnx
from msgspec import inspect as types

import covey
from aggregator.commands import audit, export, releases, steer, token
from aggregator.console import search
from aggregator.console.app import OPERATIONS, _Api, routes
from aggregator.console.pulse import Health
from aggregator.controls import AuditEntry
from aggregator.jobs.journal import RoundStatus
from aggregator.jobs.records import Phase
from aggregator.jobs.releases import State
from aggregator.monitoring.device_status import OUTCOMES, STATES
from aggregator.monitoring.lineage import Lineage
from aggregator.monitoring.privacy import PrivacyStatus
from aggregator.monitoring.status import Status
from covey.cli import root
from covey.commands import evaluate, init, predict
from covey.commands import inspect as inspect_command
from covey.compiler.architecture import zoo
from covey.compiler.plan import compile_plan
from covey.job import Job
from covey.job.aggregate import _RULES
from covey.job_file import parse_job
from covey.profile import Profile
from covey.queries import KINDS
from covey.revision import Revision
from covey.wire import messages
from covey.wire.token import Token
from edge_agent.doctor import command as doctor
from edge_agent.doctor.checks import Finding
from edge_agent.serving import scorer
from edge_agent.serving.scorer import predictions
from simulations.commands import demo
from simulations.examples.tune import report as check
from simulations.fleet.scenario import LINKS, Group
from simulations.report.records import Report
from simulations.studies.folds import Result
from simulations.studies.sweep import Ranking

HERE = Path(__file__).parent
TASKS = "classify", "regress", "forecast", "anomaly", "cluster", "pretrain"


def _commands():
    context = click.Context(root)
    for name in root.list_commands(context):
        for at, each in enumerate(root.get_command(context, name).params):
            if isinstance(each, click.Argument):
                yield f"command {name} argument {at}"
                continue
            variable = [f"${each.envvar}"] if each.envvar else []
            yield " ".join(["command", name, *each.opts, *variable])
            for choice in getattr(each.type, "choices", ()):
                yield f"command {name} {each.opts[-1]} {choice}"


def _default(field):
    factory = field.default_factory
    return field.default if factory is msgspec.NODEFAULT else factory()


def _keys(word, kind, prefix=""):
    for field in kind.fields:
        name = prefix + field.name
        if isinstance(field.type, types.StructType):
            yield from _keys(word, field.type, f"{name}.")
            continue
        yield f"{word} {name}" + ("" if field.required else f" (default {_default(field)!r})")
        choices = re.findall(r"LiteralType\(values=(\(.*?\))\)", repr(field.type))
        for choice in (each for group in choices for each in ast.literal_eval(group)):
            yield f"{word} {name} = {choice}"


def _settings():
    yield from _keys("key", types.type_info(Job))
    yield from (f"key aggregate.rule = {each}" for each in _RULES)
    yield from _keys("scenario", types.type_info(Group))
    yield from (f"scenario link = {each}" for each in LINKS)
    for name, path in zoo().items():
        yield f"architecture {name}"
        options = list(inspect.signature(runpy.run_path(path)["build"]).parameters.values())[2:]
        yield from (f"architecture {name} {each.name}" for each in options)


def _inside(kind):
    if isinstance(kind, types.StructType):
        return [field.type for field in kind.fields]
    names = "type", "item_type", "value_type"
    several = getattr(kind, "types", None) or getattr(kind, "item_types", ())
    return [*several, *(getattr(kind, each) for each in names if hasattr(kind, each))]


def _structs(*roots):
    """These records, and all that they hold."""
    found, kinds = {}, list(types.multi_type_info(roots))
    while kinds:
        if isinstance(kind := kinds.pop(), types.StructType):
            found[kind.cls] = kind
        kinds += _inside(kind)
    return found.values()


def _shape(kind):
    if isinstance(kind, types.StructType):
        return kind.cls.__name__
    if isinstance(kind, types.Metadata):
        return _shape(kind.type)
    if isinstance(kind, types.UnionType):
        return "union"  # A later version may add to it; its members have lines of their own.
    inner = ", ".join(map(_shape, _inside(kind)))
    return type(kind).__name__.removesuffix("Type").lower() + f"[{inner}]" * bool(inner)


def _json():
    # `Status` names this one in quotes, so that `covey status` need not load it.
    inspect.getmodule(Status).PrivacyStatus = PrivacyStatus
    documents = Status, Lineage, RoundStatus, AuditEntry, search.Page, search.Query, Health, Result
    for kind in _structs(*documents, Report, Ranking, check.Report, Finding, *OPERATIONS.values()):
        owner = f"{kind.cls.__module__.partition('.')[0]}.{kind.cls.__name__}"
        yield from (f"json {owner} {field.encode_name}" for field in kind.fields)
    # These modules write their documents as dictionaries, and have no others.
    printers = audit, export, releases, steer, token, evaluate, init, inspect_command, predict
    for module in (*printers, doctor, demo, predictions, scorer):
        owner = "doctor" if module is doctor else module.__name__.rpartition(".")[2]
        functions = [n for n in ast.parse(inspect.getsource(module)).body if hasattr(n, "body")]
        for node in (each for function in functions for each in ast.walk(function)):
            keys = node.keys if isinstance(node, ast.Dict) else ()
            yield from (f"json {owner} {key.value}" for key in keys if hasattr(key, "value"))
    values = {"device state": STATES, "update outcome": OUTCOMES, "sort": search._ORDERS}
    values |= {"release state": typing.get_args(State), "phase": typing.get_args(Phase)}
    yield from (f"json {name} = {each}" for name, choices in values.items() for each in choices)


def _metrics():
    """The manual's, which `tests/fleet/test_monitoring.py` holds to what is served."""
    manual = (HERE.parent / "docs" / "monitoring.md").read_text()
    return (f"metric {each}" for each in re.findall(r"`(covey_\w+(?:\{\w+\})?)`", manual))


def _models():
    for task in TASKS:
        target = {"target": "y"} if task in ("classify", "regress") else {}
        data = {"channels": ["a", "b"], "window": 16, **target}
        job = parse_job({"name": "-", "data": data, "model": {"task": task}})
        count = {"regress": 1, "forecast": 2}.get(task, 0)
        classes = (("p", "q"), (1, 1)) if task == "classify" else ((), ())
        profile = Profile((0, 0), (1, 1), *classes, (0,) * count, (1,) * count)
        plan, weights = compile_plan(job, profile, 0)
        model = onnx.load_from_string(Revision(plan, profile).render(weights, 1, {}))
        for side in ("input", "output"):
            for at, each in enumerate(getattr(model.graph, side)):
                yield f"model {task} {side} {at} {each.name}"
    manual = (HERE.parent / "docs" / "releases.md").read_text()
    yield from (f"model metadata {each}" for each in re.findall(r"`(covey\.\w+)`", manual))


def _python():
    for module in (covey, covey.layers):
        for name in module.__all__:
            thing = getattr(module, name)
            yield f"python {module.__name__}.{name}"
            if inspect.isfunction(thing):
                for at, each in enumerate(inspect.signature(thing).parameters.values()):
                    place = "" if each.kind is each.KEYWORD_ONLY else f" at {at}"
                    yield f"python {module.__name__}.{name}({each.name}){place}"


def _wire():
    for kind in _structs(messages.Message, Token, Revision):
        name = kind.cls.__name__ + (f"#{kind.tag}" if kind.tag else "")
        for at, field in enumerate(kind.fields):
            default = "" if field.required else f" = {_default(field)!r}"
            yield f"wire {name}[{at}] {field.name}: {_shape(field.type)}{default}"
    yield from (f"wire Query kind {each}" for each in KINDS)
    for member in (*messages.Flag, *messages.Verdict):
        yield f"wire {type(member).__name__} {member.value} {member.name}"


def _routes():
    for route in routes(_Api.__new__(_Api)):
        yield f"route {min(route.methods)} {route.path}"


def surface():
    parts = _commands, _settings, _python, _wire, _routes, _json, _metrics, _models
    return sorted({line for part in parts for line in part()})


def test_nothing_public_has_gone_and_nothing_is_public_by_accident():
    promised, now = set((HERE / "surface.txt").read_text().splitlines()), set(surface())
    assert not promised - now, "these are promised for good"
    assert not now - promised, "if these are meant to be public, add them to surface.txt"


if __name__ == "__main__":
    print(*surface(), sep="\n")
