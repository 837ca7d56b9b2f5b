import pytest
from support.logs import job_text, make_job

from covey.device_settings import pack_settings, unpack_settings
from covey.errors import InputError
from covey.job_file import load_job

DESIGN_JOB = """
name = "activity"
[data]
channels = ["ax", "ay", "az", "gx", "gy", "gz"]
target = "activity"
window = 128
stride = 64
[model]
task = "classify"
architecture = "cnn"
[train]
rounds = 60
min_devices = 8
[compression]
ratio = 100
[aggregate]
rule = "mean"
mode = "sync"
[privacy]
secure_aggregation = false
"""


def test_every_section_loads_and_set_overrides_it(tmp_path):
    (tmp_path / "job.toml").write_text(DESIGN_JOB)
    job = load_job(
        tmp_path / "job.toml", ["train.rounds=3", "data.target=what it did", "link.disconnect=true"]
    )
    assert (job.train.rounds, job.train.min_devices, job.compression.ratio) == (3, 8, 100)
    assert (job.data.target, job.link.disconnect) == ("what it did", True)


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("train.round=3", ['unknown key "train.round"', 'Did you mean "rounds"']),
        ("trian.rounds=3", ['Did you mean "train"']),
        ("model.rounds=3", ['Did you mean "train.rounds"']),
        ("train.rounds=many", ["train.rounds = 'many'", "expected int", "How many rounds"]),
        ("train.quorum=2", ["train.quorum = 2", "<= 1"]),
        ("train.deadline=nan", ["train.deadline is nan"]),
        ("model.task=clasify", ['Did you mean "classify"']),
        ("train", ["section.key=value"]),
        ("train=3", ["train = 3"]),
        ("data.held_out=0", ["nothing to score"]),
        ("release.stages=[0.5, 0.1]", ["does not rise"]),
    ],
)
def test_a_bad_setting_names_the_key_and_the_fix(setting, words):
    with pytest.raises(InputError) as caught:
        make_job(setting)
    assert caught.value.fix and all(word in str(caught.value) for word in words)


def test_an_architecture_file_is_found_beside_the_job_and_its_path_stays_at_home(tmp_path):
    (tmp_path / "job.toml").write_text(job_text(architecture="mine.py"))
    job = load_job(tmp_path / "job.toml")
    assert job.model.architecture == str(tmp_path / "mine.py")
    assert (
        b"mine" not in pack_settings(job)
        and unpack_settings(pack_settings(job)).job.data == job.data
    )


def test_a_file_is_beside_the_job_unless_it_was_typed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "jobs").mkdir()
    for folder in (tmp_path, tmp_path / "jobs"):
        (folder / "net.py").touch()
    path = tmp_path / "jobs" / "job.toml"
    path.write_text(job_text(architecture="net.py"))
    assert load_job(path).model.architecture == str(tmp_path / "jobs" / "net.py")
    typed = load_job(path, ["model.architecture=net.py"])
    assert typed.model.architecture == str(tmp_path / "net.py")
