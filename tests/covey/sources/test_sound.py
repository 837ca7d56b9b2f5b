import numpy as np
import onnx
import pytest
import soundfile
import soxr
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace
from scipy import signal
from support.clips import PITCHES, tone, write_sound
from support.journey import outputs, rehearse, run

from covey.datasets import open_dataset
from covey.device_settings import pack_settings, unpack_settings
from covey.errors import InputError
from covey.graph import sound
from covey.graph.export import export_graph, export_header
from covey.graph.tensor import BATCH, placeholder
from covey.job_file import load_job, parse_job
from covey.model import Model
from covey.sources import source_of
from covey.sources.sound import SoundDecoder, resampled

FORMS = [(8000, "wav", "PCM_U8", 1), (44100, "flac", "PCM_24", 2), (16000, "ogg", None, 1)]


def job(task="anomaly", **data):
    data = {"source": "sound", "rate": 8000} | data
    return parse_job({"name": "-", "data": data, "model": {"task": task}})


def test_on_a_device_a_name_that_is_no_class_is_no_label(tmp_path):
    for name in ("low", "high", "new"):
        write_sound(tmp_path / f"{name}.wav", tone(300, 3))
    whole = job("classify", labels="file", window=4000)
    whole = replace(whole, model=replace(whole.model, classes=("high", "low")))
    told = unpack_settings(pack_settings(whole)).job
    assert open_dataset(tmp_path, told).train.classes == ("high", "low")


def test_a_fleet_of_unlike_recorders_learns_from_its_folders(tmp_path):
    for device, (rate, suffix, subtype, channels) in enumerate(FORMS):
        for name, pitch in PITCHES.items():
            for take in range(7):
                samples = np.tile(
                    tone(pitch, 0.4 + take / 8, rate, [device, take])[:, None], channels
                )
                part = "test" if take == 3 else "train"
                path = tmp_path / part / f"mic-{device}" / name / f"{take}.{suffix}"
                write_sound(path, samples, rate, subtype)

    report = rehearse(tmp_path / "train", tmp_path / "test", "data.rate=8000")

    assert report["metrics"]["accuracy"] == 1 and report["release"] == 1
    model = onnx.load(report["model"])
    onnx.checker.check_model(model, full_check=True)
    assert {x.key: x.value for x in model.metadata_props}["covey.rate"] == "8000"
    windows = np.stack([tone(PITCHES[name], seed=9)[:, None] for name in sorted(PITCHES)])
    [probabilities] = outputs(report["model"], windows=windows).values()
    assert probabilities.argmax(1).tolist() == [0, 1, 2]
    with pytest.raises(InputError, match="sound must be floats"):
        Model(report["model"]).predict((windows * 2**15).astype(np.int16))
    long = write_sound(
        tmp_path / "long.wav", np.r_[tone(300, 2, 22050), tone(2000, 2, 22050)], 22050
    )
    said = {
        x["time"]: x["prediction"] for x in run("predict", report["model"], long)["predictions"]
    }
    assert (len(said), said[1.0], said[2.0], said[3.0], said[4.0]) == (
        7,
        "low",
        "low",
        "high",
        "high",
    )


def test_a_new_sound_is_an_anomaly_and_silence_is_not(tmp_path):
    for device in range(2):
        hum = 10.0**-device * tone(300, 60, seed=device)
        write_sound(tmp_path / f"train/fan-{device}/hum.wav", hum, subtype="FLOAT")
    whine = np.r_[hum[:80000], hum[:40000] + 0.03 * tone(2500, 5), np.zeros(40000)]

    report = rehearse(tmp_path / "train", None, "train.rounds=3")

    path = write_sound(tmp_path / "later.wav", whine, subtype="FLOAT")
    found = run("predict", tmp_path / "out/devices/fan-1.onnx", path)["predictions"]
    during = [
        {x["prediction"] for x in found if start + 1 <= x["time"] <= stop}
        for start, stop in ((0, 10), (10, 15), (15, 20))
    ]
    assert report["release"] and during == [{"normal"}, {"anomaly"}, {"off"}]


def test_a_side_file_labels_stretches_of_a_recording(tmp_path):
    write_sound(tmp_path / "a.wav", tone(300, 6))
    (tmp_path / "labels.csv").write_text("file,start,end,label\na.wav,0,2,idle\na.wav,4,6,run\n")

    windows = open_dataset(
        tmp_path, job("classify", labels="labels.csv", stride=8000), held_out=0
    ).train

    labels = [windows.classes[each] for each in windows.targets]
    assert dict(zip(windows.starts // 8000, labels, strict=True)) == {
        0: "idle",
        1: "idle",
        4: "run",
        5: "run",
    }


def test_the_front_end_is_a_spectrogram_with_its_peak_at_the_tone():
    x = placeholder("windows", [BATCH, 8000, 1])
    y = sound.log_mel(x, 8000)
    model = export_header([y])[0]
    model.graph.CopyFrom(export_graph("model", [x], {"y": y}))
    samples = tone(1000)

    logs = outputs(model.SerializeToString(), windows=samples[None, :, None])["y"][0]

    frames = np.lib.stride_tricks.sliding_window_view(samples, 256)[::80]
    power = (
        np.abs(
            np.fft.rfft(signal.detrend(frames, type="constant") * signal.get_window("hann", 256))
        )
        ** 2
    )
    edges = 700 * np.expm1(np.linspace(np.log1p(40 / 700), np.log1p(4000 / 700), 42)) * 256 / 8000
    bank = np.array([np.interp(np.arange(129), edges[n : n + 3], [0, 1, 0]) for n in range(40)])
    assert np.abs(4 * logs - 4 - np.log(power @ bank.T / 256 + 1e-7)).max() < 0.01


@settings(max_examples=40, deadline=None)
@given(st.sampled_from([4000, 11025, 44100, 48000]), st.integers(0, 12000), st.integers(1, 3000))
def test_a_piece_is_resampled_as_the_whole_would_be(rate, start, count):
    samples = tone(440, 2, rate)[:, None]

    piece = resampled(lambda first, stop: samples[first:stop], rate, job().data, start, count)

    assert np.abs(piece - soxr.resample(samples, rate, 8000)[start : start + count]).max() < 1e-3


@pytest.mark.parametrize("suffix", ["wav", "flac", "ogg"])
@pytest.mark.parametrize("share", [0, 0.002, 0.6])
def test_a_damaged_file_is_named_and_the_rest_are_read(tmp_path, suffix, share):
    whole = write_sound(tmp_path / f"whole.{suffix}", tone(300, 5)).read_bytes()
    (cut := tmp_path / f"cut.{suffix}").write_bytes(whole[: int(share * len(whole))])

    with pytest.raises(InputError, match=rf"cut\.{suffix} (is (empty|cut short|damaged)|lasts)"):
        SoundDecoder(job().data).length(cut)
    dataset = open_dataset(tmp_path, job(), held_out=0)
    assert len(dataset.train) == 9 and f"cut.{suffix}" in dataset.notes[0]


def test_a_growing_file_gives_each_window_once_across_a_restart(tmp_path):
    data, samples, times = job().data, tone(300, 4), []
    follower = source_of(data).follow(tmp_path, data, None)
    assert not [*follower.poll(0)]

    with soundfile.SoundFile(tmp_path / "live.wav", "w", 8000, 1, "FLOAT") as file:
        for at, piece in enumerate(np.array_split(samples, 7)):
            file.write(piece)
            file.flush()
            follower = source_of(data).follow(tmp_path, data, follower.save())
            for batch in follower.poll(at / 10):
                times += batch.times
                assert (
                    batch.windows[-1, :, 0] == samples[batch.rows[-1] - 8000 : batch.rows[-1]]
                ).all()

    assert times == [1, 1.5, 2, 2.5, 3, 3.5, 4]


def test_damage_in_the_middle_of_a_file_leaves_out_only_that(tmp_path):
    content = bytearray(write_sound(tmp_path / "a.flac", tone(300, 5)).read_bytes())
    content[20000:20200] = bytes(200)
    (tmp_path / "b.flac").write_bytes(content)
    dataset = open_dataset(tmp_path, job(), held_out=0)
    assert dataset.summary() and len(dataset.train) == 9 and "b.flac" in dataset.notes[0]


def test_old_clips_are_not_scored_again_whatever_their_names_or_their_disk(tmp_path):
    data, folder = job().data, tmp_path / "disk"
    write_sound(folder / "a.wav", tone(300)).rename(folder / "caf\udce9.wav")
    follower, found = source_of(data).follow(folder, data, None), []
    for now, (old, new) in enumerate([("disk", "disk"), ("disk", "away"), ("away", "disk")]):
        (tmp_path / old).rename(tmp_path / new)
        found += follower.poll(10 * now)
        follower = source_of(data).follow(folder, data, follower.save())
    write_sound(folder / "b.wav", tone(300))
    assert [x.source for x in (*found, *follower.poll(50))] == [str(folder / "b.wav")]


def test_a_wav_is_read_before_its_recorder_has_written_its_length(tmp_path):
    path = write_sound(tmp_path / "a.wav", samples := tone(300, 2), subtype="PCM_16")
    content, decoder = path.read_bytes(), SoundDecoder(job().data)
    path.write_bytes(
        content[:4] + (36).to_bytes(4, "little") + content[8:40] + bytes(4) + content[44:]
    )
    assert decoder.length(path, growing=True) == 16000
    assert decoder.read(path, 9000, 50)[:, 0] == pytest.approx(samples[9000:9050], abs=1e-4)


@pytest.mark.parametrize("place", ["{}.wav", "{}/1.wav"])
def test_a_recording_that_is_there_to_be_scored_is_no_class(tmp_path, place):
    for device in ("mic-1", "mic-2"):
        for name, pitch in PITCHES.items():
            write_sound(tmp_path / "fleet" / device / place.format(name), tone(pitch, 3))
    run("init", tmp_path / "fleet", "-o", tmp_path / "job.toml")
    live = write_sound(tmp_path / "fleet/mic-1/rec_0001.wav", tone(300, 3))

    dataset = open_dataset(live.parent, load_job(tmp_path / "job.toml"))

    assert dataset.train.classes == tuple(sorted(PITCHES))
    write_sound(live.with_stem("rec_0002"), tone(300, 3))
    assert not dataset.refresh()
    assert run("inspect", live) == {
        "rate": 8000,
        "channels": 1,
        "seconds": 3,
        "format": "WAV PCM_16",
    }


@pytest.mark.parametrize(
    "text", ["file,label\na.wav,idle\nb,run", "Pumps\r\nClass;File name\r\nidle;a\r\nrun;b.wav\r\n"]
)
def test_a_side_file_of_words_labels_whole_files(tmp_path, text):
    for name in "abc":
        write_sound(tmp_path / f"{name}.wav", tone(300))
    (tmp_path / "labels.csv").write_text(text, "utf-16")
    windows = open_dataset(tmp_path, job("classify", labels="labels.csv"), held_out=0).train
    assert [windows.classes[each] for each in windows.targets] == ["idle", "run"]
