"""All that the user docs promise is still there. `surface.txt` lists it, one thing a line.

Each test finds one kind of line as a user would, so none depends on how the code is arranged.
Wire records, private names and default values are not promised.
"""

import inspect
import json
import re
import runpy
import shutil
from pathlib import Path
from urllib.parse import urlsplit

import onnx
import pytest
from support.console import Console
from support.logs import job_text, write_fleet, write_log
from support.processes import covey as run_covey
from support.processes import covey_json, free_port, listening

import covey

HERE = Path(__file__).parent
ROOT, STORED = HERE.parent, HERE / "stored" / "format-1"
PROMISED = (HERE / "surface.txt").read_text().splitlines()
OF_A_REHEARSAL = "json check:", "json simulate:", "json sweep:"
OF_A_FLEET = (
    *("json status:", "json releases:", "json audit:", "json stats:", "json doctor:"),
    *("json --predictions:", "personal-model", "route", "json GET", "json POST"),
)
DATA = {"channels": ["flow", "heat"], "window": 8, "stride": 4, "held_out": 0.25}
QUICK = {"train.rounds": 2, "train.min_devices": 3, "release.rule": "always", "release.stages": []}


def promised(*starts):
    lines = [line for line in PROMISED if line.startswith(tuple(f"{each} " for each in starts))]
    assert lines, f"surface.txt has no line that starts with {starts}"
    return lines


def hold(found, *starts, all_public=False):
    """With `all_public`, the docs show whatever was found, so each must be promised too."""
    found, wanted = set(found), set(promised(*starts))
    assert sorted(wanted - found) == [], "these are promised"
    assert not all_public or sorted(found - wanted) == [], "add these to surface.txt"


def page(name):
    return (ROOT / "docs" / name).read_text()


def fields(source, document, path=""):
    """A line for each field, at any depth. The items of a list share their paths."""
    if isinstance(document, list):
        for item in document:
            yield from fields(source, item, path)
    elif isinstance(document, dict):
        for key, value in document.items():
            yield f"json {source}: {path}{key}"
            if isinstance(value, str):
                yield f"json {source}: {path}{key} = {value}"
            yield from fields(source, value, f"{path}{key}.")


def job_for(task):
    target = {"classify": {"target": "state"}, "regress": {"channels": ["flow"], "target": "heat"}}
    return {"name": "pumps", "data": DATA | target.get(task, {}), "model": {"task": task}}


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    return write_fleet(tmp_path_factory.mktemp("logs"), rows=64)


def test_commands_and_flags():
    """`test_docs.py` holds this page to the commands' own help."""
    found = []
    for usage, text in re.findall(r"(?ms)^## `covey (.*?)`$(.*?)(?=^## |\Z)", page("commands.md")):
        name, *arguments = re.split(r" (?=[A-Z\[])", usage)
        found += [
            f"command {name}",
            *(f"command {name} argument {n}" for n in range(len(arguments))),
        ]
        for flag, meaning in re.findall(r"(?m)^\| `(-.*?)` \| (.*)", text):
            spellings = re.findall(r"(?:^| )(--?[\w-]+)", flag)
            variables = re.findall(r"env var: (\w+)", meaning)
            choices = re.findall(r"\b[a-z][a-z-]*\b", flag.partition(f"{spellings[-1]} ")[2])
            found += [f"command {name} {each}" for each in spellings]
            found += [f"command {name} {spellings[-1]} ${each}" for each in variables]
            found += [f"command {name} {spellings[-1]} = {each}" for each in choices]
    hold(found, "command", all_public=True)


def test_job_keys():
    """`test_docs.py` holds this page to the job's types."""
    found = []
    for section, text in re.findall(r"(?ms)^## \[(\w+)\]$(.*?)(?=^## )", page("job-file.md")):
        found += [f"key {section}.{key}" for key in re.findall(r"(?m)^\| `(\w+)` \|", text)]
    hold(found, "key", all_public=True)


def test_choices_and_scenario_keys(tmp_path):
    """A name is known if it is not refused in the same words as one that is made up."""

    def refusal(line):
        kind, _, setting = line.partition(" ")
        key, _, choice = setting.partition(" = ")
        above, _, last = key.rpartition(".")
        table = {last: choice or 1}
        if kind == "choice":
            given = {"settings": {key: choice}}
        else:
            given = {
                "scenario": {"": table, "link": {"link": table}, "group": {"group": [table]}}[above]
            }
        with pytest.raises(covey.InputError) as refused:  # At the latest, for want of logs.
            covey.simulate(
                job_for("classify"), tmp_path / "absent", out=tmp_path, processes=1, **given
            )
        return refused.value.cause

    def is_known(line):
        start, name = re.fullmatch(r"(.* = |[^=]*[ .])(.+)", line).groups()
        return refusal(line) != refusal(f"{start}made_up").replace("made_up", name)

    for line in promised("choice", "scenario"):  # Each would be missed, if it went.
        assert not is_known(f"{line}_gone"), line
    hold(filter(is_known, promised("choice", "scenario")), "choice", "scenario")


def test_the_zoo():
    found = []
    for path in (ROOT / "models").glob("[a-z]*.py"):
        options = list(inspect.signature(runpy.run_path(str(path))["build"]).parameters)[2:]
        found += [f"architecture {path.stem}", *(f"architecture {path.stem} {o}" for o in options)]
    hold(found, "architecture", all_public=True)


def arguments(name, thing):
    given = inspect.signature(thing).parameters.values() if inspect.isfunction(thing) else ()
    for at, each in enumerate(x for x in given if x.name != "self"):
        yield f"python {name}({each.name})" + (
            "" if each.kind is each.KEYWORD_ONLY else f" at {at}"
        )


def test_the_python_api():
    found = []
    for prefix, module in (("covey", covey), ("covey.layers", covey.layers)):
        for name in module.__all__:
            found.append(f"python {prefix}.{name}")
            found += arguments(f"{prefix}.{name}", getattr(module, name))
    for name in ("Agent", "Client", "Model"):
        found += arguments(f"covey.{name}", getattr(covey, name).__init__)
        for member, thing in vars(getattr(covey, name)).items():
            if not member.startswith("_"):
                found += [
                    f"python covey.{name}.{member}",
                    *arguments(f"covey.{name}.{member}", thing),
                ]
    hold(found, "python", all_public=True)
    assert issubclass(covey.InputError, covey.CoveyError)


@pytest.mark.parametrize("task", sorted({line.split()[1] for line in promised("model")}))
def test_an_exported_model_and_its_predictions(task, logs, tmp_path):
    job, settings = job_for(task), dict(QUICK)
    if task == "classify":  # Privacy adds to the metadata.
        settings |= {"privacy.epsilon": 8, "privacy.classes": ["idle", "run", "stall"]}
        settings |= {"privacy.normalisation": {"flow": [12, 2], "heat": [307, 14]}}
    report = covey.simulate(job, logs, out=tmp_path, settings=settings, processes=1)
    model = onnx.load(report.model)
    found = [f"model {task} metadata {each.key}" for each in model.metadata_props]
    for side in ("input", "output"):
        found += [
            f"model {task} {side} {n} {x.name}" for n, x in enumerate(getattr(model.graph, side))
        ]
    header = run_covey("predict", report.model, logs / "pump-0").stdout.splitlines()[0]
    found += [f"model {task} predicts {column}" for column in header.split(",")]
    hold(found, f"model {task}")


def test_what_a_rehearsal_gives(logs, tmp_path):
    (job := tmp_path / "job.toml").write_text(job_text(rounds=2))
    alone = "--processes", 1, "--out", tmp_path / "out"
    documents = {
        "check": covey_json("check", job),
        "simulate": covey_json("simulate", job, logs, "--compare", *alone),
        "sweep": covey_json("sweep", job, logs, "--try", "optimiser.rate=0.1,0.2", *alone),
    }
    found = [line for name, each in documents.items() for line in fields(name, each)]
    hold(found, *OF_A_REHEARSAL)

    # In Python, the same keys are attributes.
    results = {
        "simulate": covey.simulate(job, logs, out=tmp_path / "out", processes=1),
        "sweep": covey.sweep(
            job, logs, {"optimiser.rate": [0.1, 0.2]}, out=tmp_path / "out", processes=1
        ),
    }
    for name, result in results.items():
        assert [key for key in documents[name] if not hasattr(result, key)] == []


def answering_console(processes):
    console = Console(processes)
    processes.until(lambda: listening(urlsplit(console.url).port))
    return console


def test_what_a_fleet_gives(processes, tmp_path):
    """One fleet runs. The stored ones add what is there only at certain moments."""
    documents = []
    for name in ("mid-round", "masked-sum", "canaries"):
        state = shutil.copytree(STORED / name / "aggregator", tmp_path / name)
        documents += [(each, covey_json(each, "--state", state)) for each in ("status", "releases")]
    documents.append(("audit", covey_json("audit", "--state", tmp_path / "mid-round")))

    # The release is hardly trained, so the device's personal model beats it.
    tables = 'steps = 1\n[release]\nrule = "always"\n[personal]\nlayers = ["*"]\n'
    job = tmp_path / "job.toml"
    job.write_text(job_text(rounds=1, devices=1) + tables + "[link]\nbudget_mb = 100\n")
    token = processes.serve(job, "--console", f"127.0.0.1:{free_port()}")
    log, scored = write_log(tmp_path / "logs" / "log.csv"), tmp_path / "predictions.jsonl"
    processes.agent("pump", log.parent, token, "--predictions", scored)
    console = answering_console(processes)
    processes.until(lambda: console.read("/api/status")["done"])
    documents.append(("stats", covey_json("stats", "flow", "--state", processes.state)))
    doctor = "doctor", "--state", tmp_path / "pump", "--data", log.parent
    documents.append(("doctor", covey_json(*doctor)))

    def metadata():
        return [each.key for each in onnx.load(tmp_path / "pump" / "model.onnx").metadata_props]

    processes.until(lambda: "covey.personal_from" in metadata())
    found = [f"personal-model metadata {key}" for key in metadata()]
    times = iter(range(601, 10**6))

    def a_stuck_sensor_shows():
        with log.open("a") as file:
            file.writelines(f"{next(times) / 10},9999,9999,idle\n" for _ in range(8))
        return scored.exists() and "sensor_fault" in scored.read_text()

    processes.until(a_stuck_sensor_shows)
    documents += [
        ("--predictions", json.loads(line)) for line in scored.read_text().split("\n")[:-1]
    ]

    for line in promised("route"):
        _, method, path, *body = line.split(" ", 3)
        content = "".join(body) if method == "POST" else None
        answer = console.call(path, content, Authorization=f"Bearer {console.token}")
        found += [line] * (answer.status in (200, 409))  # 409 is understood, and refused.
        if answer.headers.get_content_type() == "application/json":
            documents.append((f"{method} {path.partition('?')[0]}", answer.json))
    assert console.operate("revoke", device="pump").status == 200
    processes.agent("stranger", log.parent, token)
    processes.until(lambda: console.read("/api/status")["refused"])
    documents.append(("status", covey_json("status", "--state", processes.state)))
    for name in ("status", "releases", "audit"):  # The routes give what the commands print.
        printed = covey_json(name, "--state", processes.state)
        assert console.read(f"/api/{name}").keys() == printed.keys()

    found += [line for source, document in documents for line in fields(source, document)]
    hold(found, *OF_A_FLEET)


def test_every_metric_is_served(processes, tmp_path):
    found = []
    for name in ("mid-round", "masked-sum"):  # One has scores, and the other an epsilon.
        processes.state = shutil.copytree(STORED / name / "aggregator", tmp_path / name)
        places = "--listen", f"127.0.0.1:{free_port()}", "--console", f"127.0.0.1:{free_port()}"
        processes.serve(STORED / name / "job.toml", *places)
        served = answering_console(processes).call("/metrics").body.decode()
        for metric, labels in re.findall(r"(?m)^(covey_\w+)(\{.*\})? ", served):
            found.append(f"metric {metric}" + re.sub(r'="[^"]*"', "", labels))
        processes.stop()
    hold(found, "metric", all_public=True)


def test_every_promise_is_of_a_kind_that_is_checked():
    kinds = "command", "key", "choice", "scenario", "architecture", "python", "model", "metric"
    assert promised(*kinds, *OF_A_REHEARSAL, *OF_A_FLEET) == PROMISED
