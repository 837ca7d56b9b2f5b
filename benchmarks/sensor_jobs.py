"""Sound, images, forecasts, alarms and remaining life, each beside a plain pooled baseline.

    python -m benchmarks.sensor_jobs DATA [digits speakers bearings hands homes skab cmapss]

Each job is written by `covey init` with at most three --sets, and run by `covey simulate`. The
baselines train with scikit-learn on all the devices' data together. Exits 1 if a target is missed.

DATA has digits/, bearings/, hands/ and homes/, each with train/ and test/; and skab/ and cmapss/ as
published. The hands are from Mavi (arXiv:2011.08927), the homes from Nweye, Sankaranarayanan and
Nagy, and the digits are the Free Spoken Digit Dataset.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime
import soundfile
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image
from scipy import signal
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.linear_model import RidgeClassifierCV, RidgeCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

from covey.alarms import DAY, EventCounts

Results = Iterator[tuple[str, bool]]
"""Lines to print, each with whether it meets its target."""
TRAINING_ROWS, CAP, WINDOW = 400, 125, 30


def covey(*words: object) -> Any:
    command = [sys.executable, "-m", "covey", *map(str, words), "--json"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout)


def rehearse(fleet: Path, test: Path | None, out: Path, *settings: str) -> Any:
    covey("init", fleet, "-o", out / "job.toml", "--force", *(f"--set={x}" for x in settings))
    return covey(
        "simulate", out / "job.toml", fleet, "--out", out, *(["--test", test] if test else [])
    )


def sent(report: Any) -> str:
    return f"{(report['traffic']['up'] + report['traffic']['down']) / 1e3:,.0f} kB"


def spectra(files: list[Path], rows: int, stride: int) -> tuple[np.ndarray, list[Path]]:
    """The mean and deviation of 64 bands' log power, over each window and each third of it."""
    features, owners = [], []
    for path in files:
        samples, _ = soundfile.read(path)
        for start in range(0, max(1, len(samples) - rows + 1), stride):
            power = signal.spectrogram(samples[start : start + rows], nperseg=256, noverlap=192)[2]
            bands = power[1:].reshape(64, 2, -1).mean(1)
            logs = np.log(bands / bands.max() + 1e-4)
            thirds = [each.mean(1) for each in np.array_split(logs, 3, 1)]
            features.append(np.concatenate([logs.std(1), *thirds]))
            owners.append(path)
    return np.array(features), owners


def plain_sound(train: list[Path], test: list[Path], rows: int) -> float:
    (x, owners), (unseen, asked) = (spectra(files, rows, rows // 2) for files in (train, test))
    model = make_pipeline(StandardScaler(), SVC(C=10))
    labels, truth = ([each.stem.partition("_")[0] for each in paths] for paths in (owners, asked))
    return float(model.fit(x, labels).score(unseen, truth))


def sounds(data: Path, out: Path, rows: int, target: float) -> Results:
    report = rehearse(data / "train", data / "test", out)
    plain = plain_sound(*(sorted(data.glob(f"{x}/*/*.wav")) for x in ("train", "test")), rows)
    own = report["metrics"]["accuracy"]
    yield f"{own:.1%} in {sent(report)}; an SVM on spectra {plain:.1%}", own >= target


def speakers(data: Path, out: Path) -> Results:
    """Each speaker in turn is left out, and scored on the test takes."""
    folders, scores = sorted((data / "digits/train").iterdir()), []
    for absent in folders:
        (fleet := out / absent.name / "fleet").mkdir(parents=True)
        for folder in set(folders) - {absent}:
            (fleet / folder.name).symlink_to(folder.resolve())
        test = data / "digits/test" / absent.name
        own = rehearse(fleet, test, fleet.parent)["metrics"]["accuracy"]
        scores.append(
            (own, plain_sound(sorted(fleet.glob("*/*.wav")), sorted(test.glob("*.wav")), 8000))
        )
        yield f"without {absent.name}: {own:.0%}; an SVM {scores[-1][1]:.0%}", True
    own, plain = np.mean(scores, 0)
    yield f"the mean: {own:.1%}; an SVM on spectra {plain:.1%}", own >= 0.85


def hands(data: Path, out: Path) -> Results:
    import torch

    from benchmarks.resnet_fine_tune import published_resnet

    model, trunk, blank = published_resnet(), out / "trunk.onnx", (torch.zeros(1, 3, 224, 224),)
    model.fc = torch.nn.Identity()
    torch.onnx.export(
        model, blank, trunk, dynamo=False, input_names=["x"], dynamic_axes={"x": {0: "n"}}
    )
    report = rehearse(data / "hands/train", data / "hands/test", out, f"model.backbone={trunk}")
    session = onnxruntime.InferenceSession(trunk)

    def features(part: str) -> tuple[list[np.ndarray], list[str]]:
        files, found = sorted(data.glob(f"hands/{part}/*/*/*")), []
        for path in files:
            pixels = np.asarray(Image.open(path).convert("RGB").resize((224, 224), Image.BILINEAR))
            x = ((pixels / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).astype(np.float32)
            found.append(session.run(None, {"x": x.transpose(2, 0, 1)[None]})[0][0])
        return found, [path.parent.name for path in files]

    ridge = make_pipeline(StandardScaler(), RidgeClassifierCV(np.logspace(-2, 4, 13)))
    own, plain = (
        report["metrics"]["accuracy"],
        ridge.fit(*features("train")).score(*features("test")),
    )
    yield f"{own:.1%}; ridge on the pooled features {plain:.1%}", own >= plain - 0.01
    kinds = {kind: sum(ways.values()) for kind, ways in report["traffic"]["by_kind"].items()}
    each = kinds.pop("trunk") / len(report["devices"])
    rest = sum(kinds.values())
    yield f"a device downloads {each / 1e6:.1f} MB of trunk; all else is {rest / 1e3:.0f} kB", True


def homes(data: Path, out: Path) -> Results:
    settings = "forecast.steps=24", "data.target=load"
    report = rehearse(data / "homes/train", data / "homes/test", out, *settings)

    def windows(part: str) -> list[np.ndarray]:
        loads = (
            np.loadtxt(x, delimiter=",", skiprows=1, usecols=1)
            for x in data.glob(f"homes/{part}/*")
        )
        return np.split(np.concatenate([sliding_window_view(x, 192) for x in loads]), [168], 1)

    (x, y), found = windows("test"), report["metrics"]
    plain = np.sqrt(
        np.mean((RidgeCV(np.logspace(0, 5, 6)).fit(*windows("train")).predict(x) - y) ** 2)
    )
    yield (
        f"RMSE {found['rmse']:.3f} in {sent(report)}; ridge on the last week {plain:.3f}, and the "
        f"seven-day mean {found['seasonal_mean_rmse']:.3f}",
        found["rmse"] <= 0.845,
    )
    yield f"the 80% band covers {found['coverage']:.1%}", 0.77 <= found["coverage"] <= 0.83


def skab(data: Path, out: Path) -> Results:
    """Each file's first 400 rows train, with their labels hidden."""
    tables = []
    for path in sorted((data / "skab").glob("*.csv")):
        header, *rows = path.read_text().splitlines()
        hidden = [row.rsplit(";", 2)[0] + ";0;0" for row in rows[:TRAINING_ROWS]]
        for part, lines in (("fleet", hidden), ("test", rows[TRAINING_ROWS:])):
            (out / part).mkdir(exist_ok=True)
            (out / part / path.name).write_text("\n".join([header, *lines, ""]))
        tables.append(np.loadtxt(rows, delimiter=";", usecols=range(1, 10)))
    for rate in (1000, 200, 50, 10, 1, 0.1):
        settings = (
            "data.target=anomaly",
            "model.task=anomaly",
            f"anomaly.false_alarms_per_day={rate}",
        )
        found = rehearse(out / "fleet", out / "test", out, *settings)["metrics"]
        hits, false = found["faults_found"], found["false_alarms_per_day"]
        yield (
            f"set to {rate:g} a day: {hits} of {found['faults']} faults, after "
            f"{found['delay_seconds']:.0f} s, with {false:.0f} false events a day",
            rate != 50 or (hits >= 30 and false < 50),
        )
    own = [
        (x[:, :8] - x[:TRAINING_ROWS, :8].mean(0)) / (x[:TRAINING_ROWS, :8].std(0) + 1e-9)
        for x in tables
    ]
    inverse = np.linalg.inv(np.cov(np.concatenate([x[:TRAINING_ROWS] for x in own]).T))
    for factor in (1, 2, 4, 8):
        counts = EventCounts()
        for x, table in zip(own, tables, strict=True):
            seen, scores = np.split(((x @ inverse) * x).sum(1), [TRAINING_ROWS])
            level = factor * np.quantile(seen, 0.99)
            counts.add(
                scores > level,
                scores < (level + np.median(seen)) / 2,
                table[TRAINING_ROWS:, 8] > 0,
                10,
                10,
            )
        yield (
            f"Hotelling's T² over {factor} × its 99th percentile for 10 rows: {len(counts.delays)} "
            f"of {counts.faults}, with {counts.false * DAY / counts.normal:.0f} a day",
            True,
        )


def cmapss(data: Path, out: Path) -> Results:
    """Each test engine is scored on its last window, with its life capped."""
    train, test = (data / f"cmapss/{part}_FD001.txt" for part in ("train", "test"))
    truth, scores = np.loadtxt(data / "cmapss/RUL_FD001.txt").clip(max=CAP), []
    for seed in range(3):
        rehearse(train, None, out, "model.task=life", f"life.cap={CAP}", f"train.seed={seed}")
        last = {x["group"]: x for x in covey("predict", out / "model.onnx", test)["predictions"]}
        said, low, high = np.array([[x["prediction"], x["q10"], x["q90"]] for x in last.values()]).T
        scores.append(
            (np.sqrt(np.mean((said - truth) ** 2)), np.mean((low <= truth) & (truth <= high)))
        )
        yield "seed {}: RMSE {:.2f}, and the band covers {:.0%}".format(seed, *scores[-1]), True

    def trends(path: Path) -> list[np.ndarray]:
        table, steps = np.loadtxt(path), np.linspace(-1, 1, WINDOW)
        engines = np.split(table[:, 2:], np.flatnonzero(np.diff(table[:, 0])) + 1)
        return [
            np.c_[x.mean(2), x @ steps]
            for x in (sliding_window_view(e, WINDOW, 0) for e in engines)
        ]

    engines = trends(train)
    lives = np.concatenate([np.arange(len(each))[::-1].clip(max=CAP) for each in engines])
    trees = HistGradientBoostingRegressor(random_state=0).fit(np.concatenate(engines), lives)
    plain = np.sqrt(np.mean((trees.predict([each[-1] for each in trends(test)]) - truth) ** 2))
    rmse, covered = np.mean(scores, 0)
    yield f"the mean RMSE {rmse:.2f}; boosted trees on means and slopes {plain:.2f}", rmse <= 13
    yield f"the 80% band covers {covered:.0%}", 0.72 <= covered <= 0.88


JOBS: dict[str, Callable[[Path, Path], Results]] = {
    "digits": lambda data, out: sounds(data / "digits", out, 8000, 0.97),
    "speakers": speakers,
    "bearings": lambda data, out: sounds(data / "bearings", out, 3000, 0.99),
    "hands": hands,
    "homes": homes,
    "skab": skab,
    "cmapss": cmapss,
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("jobs", nargs="*", help=", ".join(JOBS))
    args, missed = parser.parse_args(), False
    for name in args.jobs or JOBS:
        with tempfile.TemporaryDirectory() as out:
            for line, met in JOBS[name](args.data, Path(out)):
                print(f"{name}: {line}{'' if met else '  MISSED'}", flush=True)
                missed |= not met
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
