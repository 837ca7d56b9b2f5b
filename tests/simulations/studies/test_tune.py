import tomllib

import numpy as np
import pytest
from support.logs import job_text
from support.processes import covey, covey_json

from covey.drafting.draft import draft_job
from covey.job_file import load_job
from simulations import api


def hums(folder, rows=4000, rate=None, devices=3):
    """Two tones so close that only a fine spectrum, or a long window, tells them apart."""
    for device in range(devices):
        random, lines = np.random.default_rng(device), ["time,flow,heat,state"]
        for state, pitch in (("low", 2.0), ("high", 2.15)):
            x = np.sin(pitch * np.arange(rows))[:, None] + random.normal(0, 1, (rows, 2))
            lines += [
                f"{(len(lines) + n) / (rate or 1):.6f},{a:.3f},{b:.3f},{state}"
                for n, (a, b) in enumerate(x)
            ]
        folder.mkdir(exist_ok=True)
        text = "\n".join(line if rate else line.partition(",")[2] for line in lines)
        (folder / f"{device}.csv").write_text(text)
    return folder


def test_tune_finds_a_better_job_and_says_what_each_costs(tmp_path):
    job, best = tmp_path / "job.toml", tmp_path / "best.toml"
    text = job_text(rounds=2).replace("window = 8\nstride = 4", "window = 64\nstride = 64")
    job.write_text(text)

    found = covey_json("tune", job, hums(tmp_path / "logs"), "-o", best, "--minutes", 2)

    scored = [each for each in found["trials"] if each["score"] is not None]
    own = next(x for x in scored if x["settings"] == {"model.architecture": "logistic"})
    assert found["best"] == scored[0]["settings"] and scored[0]["score"] > 0.98 > 0.7 > own["score"]
    assert all(x["bytes"] and x["device_seconds"] and x["memory_bytes"] for x in scored)
    windows = {each["settings"].get("data.stride", 64) for each in scored}
    assert windows == {32, 64, 128, 256} and load_job(best).model.options["spectrum"]
    assert "will not be overwritten" in covey("tune", job, tmp_path, "-o", job, expect=2).stderr
    assert job.read_text() == text


def test_with_no_time_it_scores_one_recipe_and_keeps_an_endless_job_endless(pump_logs, tmp_path):
    job = tomllib.loads(job_text(rounds=0))

    found = api.tune(job, pump_logs, out=tmp_path / "best.toml", minutes=1e-6, processes=1)

    assert found.out_of_time and len(found.trials) == 1
    assert load_job(tmp_path / "best.toml").train.rounds == 0


@pytest.mark.parametrize(
    ("rate", "rows", "window", "options", "method"),
    [
        (50, 4000, 128, {}, "ridge"),
        (12_000, 33_000, 2048, {"spectrum": 64, "envelope": 32}, "ridge"),
        (None, 33_000, 2048, {"spectrum": 64, "envelope": 32}, "ridge"),
        (0.1, 1000, 32, {"width": 64}, "local"),
    ],
)
def test_init_writes_the_recipe_for_the_rate(rate, rows, window, options, method, tmp_path):
    job = draft_job(hums(tmp_path / "logs", rows, rate, 1)).job

    assert (job.data.window, job.model.options, job.train.method) == (window, options, method)


@pytest.mark.parametrize(
    "setting", ["train.epochs=2", "model.architecture=gru", "train.method=local"]
)
def test_init_writes_a_network_for_keys_that_need_one(setting, pump_logs):
    job = draft_job(pump_logs, [setting]).job

    assert job.model.architecture != "features" and job.train.method == "local"


def test_a_model_that_is_given_with_set_is_kept(pump_logs, tmp_path):
    job, settings = tomllib.loads(job_text(rounds=1)), {"model.architecture": "mlp"}

    found = api.tune(job, pump_logs, out=tmp_path / "best.toml", settings=settings, processes=1)

    assert {each.settings["model.architecture"] for each in found.trials} == {"mlp"}
    assert len(found.trials) > 1
