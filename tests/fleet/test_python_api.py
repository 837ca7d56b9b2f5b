"""`covey.Agent` and `covey.Client`, with a real `covey serve`."""

import datetime as dt
import json
import logging

import numpy as np
import pandas as pd
import pytest
from jsonschema import Draft202012Validator
from openapi_spec_validator import validate
from support.console import Console
from support.logs import STATES, job_text
from support.processes import covey_json, free_port

import covey
from aggregator.console.routes import ROUTES, openapi

START = dt.datetime(2026, 3, 1, tzinfo=dt.UTC)


def readings(pump_logs, name, later=0):
    frame = pd.read_csv(pump_logs / name / "log.csv")
    return frame.assign(
        time=START + pd.to_timedelta(frame["time"] + later, unit="s").dt.round("ms")
    )


def serve(processes, text):
    (processes.folder / "job.toml").write_text(text)
    return processes.serve(processes.folder / "job.toml", "--console", f"127.0.0.1:{free_port()}")


def test_a_program_pushes_readings_and_labels_and_takes_predictions_and_events(
    processes, pump_logs, tmp_path, caplog
):
    caplog.set_level(logging.INFO)
    token = serve(processes, job_text(devices=2) + '[events]\nclasses = ["stall"]\n')
    one, two = (readings(pump_logs, name) for name in ("pump-0", "pump-1"))
    with covey.Agent(token, state=tmp_path / "b", name="b") as late:
        late.push(two.drop(columns="state").assign(note="wide" * 5000))
        forms = lambda x: x, pd.Timestamp.isoformat, lambda x: np.float64(x.timestamp() * 1000)
        for form, (state, rows) in zip(forms, two.groupby("state"), strict=True):
            late.label(state, form(rows["time"].min()), form(rows["time"].max()))
        with pytest.raises(covey.InputError, match="is no time"):
            late.label("run", "noon", "later")
    with (
        covey.Agent(token, state=tmp_path / "a", name="a", tags={"city": "oslo"}) as agent,
        covey.Agent(state=tmp_path / "b"),  # It has what it was given before.
    ):
        with pytest.raises(covey.InputError, match="already in use"):
            covey.Agent(state=tmp_path / "a")
        for reading in one.to_dict("records"):
            agent.push(reading)
        assert agent.predictions() == [] and agent.releases == {}
        processes.until(lambda: processes.status.done and agent.releases)
        a, b = processes.status.devices
        assert a.windows == b.windows > 50 and a.tags == {"city": "oslo"}

        agent.push(readings(pump_logs, "pump-2", 1000).drop(columns="state"))
        found = []
        processes.until(lambda: found.extend(agent.predictions(1)) or len(found) >= 149)
        right = [each["prediction"] == STATES[(at * 4 + 4) // 200] for at, each in enumerate(found)]
        assert len(found) == 149 and sum(right) > 135
        assert found[0]["release"] == agent.releases["pumps"]
        for bad in ([1.0, 2.0], 3, {"flow": object()}, {"flow": "9" * 2**20}):
            with pytest.raises(covey.InputError):
                agent.push(bad)
    with pytest.raises(covey.CoveyError, match="closed"):
        agent.push({"flow": 1})
    with covey.Agent(state=tmp_path / "a") as again:  # Nobody had taken the event.
        assert [(x["kind"], x["state"]) for x in again.events(30)][-1] == ("stall", "start")
    assert "a starts" in caplog.text


def test_the_openapi_document_is_valid():
    validate(document := json.loads(json.dumps(openapi())))
    assert sum(map(len, document["paths"].values())) == len(ROUTES)


def test_a_client_does_all_that_the_console_can(processes, pump_logs, tmp_path):
    serve(processes, job_text(devices=2, architecture="mlp"))
    client, console = covey.Client(state=processes.state), Console(processes)
    token = client.token(uses=3, expires="1h")
    for name in ("pump-0", "pump-1"):
        processes.agent(name, pump_logs / name, token)
    processes.until(lambda: client.status().done)
    first = client.status().release

    assert [each.id for each in client.devices("pump", sort="-id")] == ["pump-1", "pump-0"]
    assert client.devices(troubled=True) == [] and len(client.rounds()) == 4
    assert [x.devices for x in client.tokens() if x.uses == 3] == [["pump-0", "pump-1"]]
    assert client.download() == (tmp_path / "pump-0" / "model.onnx").read_bytes()
    stats = client.stats("flow", quantiles=np.array([0.5]), range=(0, 20), bins=2)
    assert (stats.rows, stats.devices, stats.edges) == (1200, 2, [0, 10, 20])

    small = tmp_path / "m.int8.onnx"
    assert covey_json("export", "--state", processes.state, "-o", small)["ranges_from"][0] == "2"
    number = client.propose(small)["release"]
    processes.until(lambda: client.status().release == number)
    assert covey.Model(client.download(number)).release == number
    assert client.rollback(first)["result"] and client.status().pinned
    assert client.unpin() and client.pin() and client.pause() and client.status().paused
    assert client.resume() and client.releases()[-1].proposed == small.name

    (other := tmp_path / "other.toml").write_text(job_text().replace("pumps", "a/b & c"))
    assert client.apply(other, dry_run=True) and len(client.jobs()) == 1
    assert client.apply(other)["job"] == client.jobs()[1].name == "a/b & c"
    second = covey.Client(console.url, console.token, job="a/b & c")
    assert second.status().name == "a/b & c" and second.retire()
    (labels := tmp_path / "labels.csv").write_text("asset,start,end,label\npump-0,1,2,run\n")
    assert "run" in client.label(labels, {"device": "asset"})["result"]
    assert client.revoke("pump-0") and client.forget("pump-1") and client.cancel("all")
    assert {"token", "stats", "calibrate", "forget"} <= {x.operation for x in client.audit()}

    document = console.read("/api/openapi.json")
    for path, methods in document["paths"].items():
        answer = methods.get("get", {}).get("responses", {}).get("200", {}).get("content", {})
        if schema := answer.get("application/json", {}).get("schema"):
            Draft202012Validator(schema | document).validate(console.read(path))

    viewer = covey_json("token", "--state", processes.state, "--viewer", "--console")["link"]
    assert covey.Client(viewer).status().round == client.status().round
    for call, error in (
        (covey.Client(viewer).token, "a viewer's token can't"),
        (covey.Client(console.url, "wrong").status, "not the console's token"),
        (client.approve, "no release"),
        (lambda: client.token(expires="soon"), "not a duration"),
        (lambda: client.stats("flwo"), 'Did you mean "flow"'),
        (lambda: client.apply("absent.toml"), "can't read"),
    ):
        with pytest.raises(covey.InputError, match=error):
            call()
    assert client.rotate()
    with pytest.raises(covey.CoveyError, match="can't reach the console"):
        covey.Client(f"http://127.0.0.1:{free_port()}", "any").status()
