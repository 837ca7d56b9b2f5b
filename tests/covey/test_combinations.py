import pytest
from support.logs import make_job

from aggregator.jobs.settings import apply_edit
from covey.algorithms import algorithm_of
from covey.device_settings import pack_settings, unpack_settings
from covey.errors import InputError
from covey.job_file import parse_job

RIDGE = "model.task=regress train.method=ridge model.architecture=linear"


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ("aggregate.rule=medain", 'Did you mean "median"'),
        ("aggregate.buffer=4", "a sync round has no buffer"),
        ("aggregate.mode=async train.quorum=0.5", "no round waits for a quorum"),
        ("aggregate.mode=async aggregate.buffer=101", "could never fill"),
        ("aggregate.mode=async aggregate.buffer=2 aggregate.rule=krum", "fewer than 3 updates"),
        ("cohorts.rounds=3", "what a cohort is"),
        ("train.method=scaffold aggregate.optimiser=adam", "hides"),
        ("train.method=gradient optimiser.clip=1", "no longer adds up"),
        ("train.method=gradient train.steps=3", "no local steps"),
        ("train.method=ridge model.task=anomaly", "solves only"),
        (f"{RIDGE} aggregate.rule=median", "plain sums"),
        ("augment.rotation=10", "finds no three channels"),
        ("augment.axes=[['flow','heat','flow']]", "names a channel twice"),
        ("model.task=forecast augment.scaling=0.1", "would not turn or stretch"),
        ("model.task=regress augment.balance=true", "needs classes"),
        ("upload.bytes=10", "no room for a window"),
        ("upload.bytes=1000 model.task=anomaly", "learns from no labels"),
    ],
)
def test_a_combination_that_cannot_work_is_refused_with_its_reason(settings, reason):
    with pytest.raises(InputError, match=reason):
        make_job(*settings.split())


def test_a_choice_brings_its_own_defaults_and_the_file_overrides_them():
    table = {"name": "x", "data": {"channels": ["a"]}, "model": {"task": "forecast"}}
    job = parse_job(table, ["train.method=Ridge"])
    assert (job.train.rounds, job.model.architecture) == (1, "linear")
    assert parse_job(table, ["train.method=ridge", "train.rounds=0"]).train.rounds == 0


@pytest.mark.parametrize(
    "settings", ["train.method=gradient", "train.method=scaffold", RIDGE, "upload.bytes=999"]
)
def test_a_device_reads_its_settings_and_finds_the_jobs_algorithm(settings):
    job = make_job(*settings.split())
    received = unpack_settings(pack_settings(job)).job
    assert received.upload == job.upload and algorithm_of(received) is algorithm_of(job)


def test_an_edit_that_would_leave_a_conflict_is_set_aside_whole():
    running, refused = make_job("privacy.secure_aggregation=true"), ["privacy.secure_aggregation"]
    assert apply_edit(running, make_job("aggregate.rule=median")) == (running, refused)


@pytest.mark.parametrize(
    ("setting", "method"),
    [
        ("optimiser.l2=0.1", "ridge"),
        ("aggregate.mode=sync", "ridge"),
        ("optimiser.rate=0.05", "local"),
        ("aggregate.mode=async", "local"),
        ("train.steps=3", "local"),
        ("augment.jitter=0.1", "local"),
    ],
)
def test_a_key_that_needs_steps_has_features_solved_and_then_trained(setting, method):
    table = {"name": "x", "data": {"channels": ["a"], "target": "y"}}

    job = parse_job(table | {"model": {"task": "classify", "architecture": "features"}}, [setting])

    assert (job.train.method, job.train.rounds > 1) == (method, method == "local")
