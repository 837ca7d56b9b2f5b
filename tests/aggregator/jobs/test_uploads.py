import numpy as np
import pandas as pd
import pytest
from support.fleet import Fleet
from support.logs import make_job, write_log

from aggregator.fleet.roster import Device
from aggregator.upload_files import write_uploads
from covey.datasets import open_dataset
from covey.faults import Code
from covey.wire.answers import Decline, Findings
from covey.wire.messages import Report

WINDOW_BYTES = 8 * 2 * 4 + 16


def uploads(tmp_path, *settings, name="a", may_upload=True, rounds=4):
    """Two states are labelled in part. The third is rare, and labelled nowhere."""
    fleet = Fleet(make_job(f"upload.bytes={6 * WINDOW_BYTES}", *settings, devices=2, rounds=rounds))
    for seed in (1, 2):
        fleet.add(
            f"other-{seed}", write_log(tmp_path / f"{seed}.csv", seed, labels=("idle", "run"))
        )
    table = pd.read_csv(
        write_log(tmp_path / "own.csv", rows=400, noise=0.2, labels=("idle", "run", ""))
    )
    table.loc[table.index % 400 >= 100, "state"] = ""
    table[:920].to_csv(tmp_path / "own.csv", index=False)
    fleet.add(name, tmp_path / "own.csv", may_upload=may_upload)
    fleet.finish()
    write_uploads(fleet.aggregator.records, fleet.core.run.settings.job, tmp_path / "uploads")
    return fleet, table, sorted((tmp_path / "uploads").glob("*/*"))


def answers(fleet, kind):
    return [each.answer for each in fleet.sent(Report) if isinstance(each.answer, kind)]


def test_unlabelled_windows_land_as_logs_once_each_and_within_the_budget(tmp_path):
    fleet, table, files = uploads(tmp_path, "release.every=2", "release.rule=always")

    assert len(files) == 12
    assert {len(each.payload) for each in answers(fleet, Findings)} == {6 * WINDOW_BYTES}
    rows = pd.concat(map(pd.read_csv, files))
    assert rows["state"].isna().all() and rows["time"].is_unique
    source = table.set_index("time").loc[rows["time"]]
    np.testing.assert_array_equal(source[["flow", "heat"]], rows[["flow", "heat"]])
    assert (source["state"].fillna("") == "").all()


def test_novel_windows_are_from_the_state_that_has_no_labels(tmp_path):
    _, _, files = uploads(tmp_path, "upload.selection=novel")
    assert sum(pd.read_csv(file)["time"][0] > 80 for file in files) >= 3


def test_nothing_leaves_a_device_whose_owner_has_not_allowed_it(tmp_path):
    fleet, _, files = uploads(tmp_path, may_upload=False)
    assert not files and not answers(fleet, Findings)
    assert "--allow-upload" in fleet.status.notes[0]


def test_the_device_itself_refuses_an_aggregator_that_asks_anyway(tmp_path, monkeypatch):
    monkeypatch.setattr(Device, "may_upload", property(lambda _: True, lambda *_: None))
    fleet, _, files = uploads(tmp_path, may_upload=False)
    assert not files and answers(fleet, Decline)[0].reason.code == Code.NO_UPLOADS


@pytest.mark.parametrize("name", ["../../up", "..", "é/" * 50])
def test_a_devices_name_stays_one_folder(name, tmp_path):
    _, _, files = uploads(tmp_path, name=name)
    assert len(files) == 6 and not files[0].parent.name.startswith(".")


def test_labelled_uploads_train_under_a_job_with_its_own_ways_of_reading(tmp_path):
    _, _, files = uploads(tmp_path)
    for file in files[:4]:
        file.write_text(file.read_text().replace(",\n", ",stall\n"))
    job = make_job("data.time=['day', 'clock']", "data.decimal=','", "data.columns=['a', 'b']")
    windows = open_dataset(tmp_path / "uploads", job, held_out=0).train
    assert (len(windows), windows.classes) == (4, ("stall",))
