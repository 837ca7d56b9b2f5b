"""An agent's peak resident memory over its whole life, with a solved job and with a neural one.

    python benchmarks/agent_memory.py HAPT

Real agents each read one subject's logs, join over a real Mosquitto, train, score, install
releases, serve a growing log and stop. Exits 1 if the largest peak of a job misses its target.
"""

import argparse
import gzip
import shutil
import subprocess
import sys
import time
from pathlib import Path

from real_fleet import ProcessMeter, memory_mb, real_fleet, settings  # isort: skip

from hapt import HAPT_JOB
from support.processes import covey

TARGETS_MB = {"solved": 70, "neural": 85}
_FLOOR = """\
import sys, numpy, onnxruntime
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1
session = onnxruntime.InferenceSession(sys.argv[1], options, providers=["CPUExecutionProvider"])
print(flush=True)
sys.stdin.read()
"""


def floor_mb(model):
    """The peak of a bare Python that imports numpy and onnxruntime, and opens the model."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    command = ["env", "OPENBLAS_NUM_THREADS=1", sys.executable, "-c", _FLOOR, model]
    with subprocess.Popen(command, **pipes) as process:
        assert process.stdout.readline()
        (meter := ProcessMeter(process.pid)).read()
    return meter.peak_mb


def measure(kind, subjects, rounds):
    """Returns the largest peak of any agent, the most anonymous memory seen, and the floor."""
    with real_fleet() as fleet:
        job, pairs = fleet.folder / "job.toml", [f"train.min_devices={len(subjects)}"]
        if kind == "solved":
            covey("init", subjects[0].parent, "-o", job)
        else:
            job.write_text(HAPT_JOB)
            pairs += [f"train.rounds={rounds}", "train.steps=10"]
        broker = f"mqtt://127.0.0.1:{fleet.mosquitto()}"
        token = fleet.serve(job, "--broker", broker, *settings(*pairs))
        homes = [fleet.folder / f"{each.name}-files" for each in subjects]
        meters, anonymous = [], []
        for subject, home in zip(subjects, homes, strict=True):
            logs = shutil.copytree(subject, home / "logs")
            logs.chmod(0o755)
            agent = fleet.agent(subject.name, logs, token, "--predictions", home / "out.jsonl")
            meters.append(ProcessMeter(agent.pid))

        def sample():
            for subject, meter in zip(subjects, meters, strict=True):
                if (agent := fleet.running[subject.name]).poll() is None:
                    meter.read()
                    anonymous.append(memory_mb(agent.pid, "RssAnon"))

        def until(condition):
            fleet.until(lambda: sample() or condition(), 600)

        def lines(path):
            return path.read_text().count("\n") if path.exists() else 0

        until(lambda: "the job is done" in fleet.log("aggregator"))
        until(lambda: all("serving release" in fleet.log(each.name) for each in subjects))
        # Another person's recording, or it would be passed over as a copy.
        for other, home in zip(subjects[1:] + subjects[:1], homes, strict=True):
            rows = gzip.decompress(min(other.iterdir()).read_bytes()).splitlines(keepends=True)
            (home / "logs" / "live.csv").write_bytes(b"".join(rows[:5000]))
        surveyed = time.monotonic() + 12  # An agent looks for new logs to train on every 10 s.
        until(lambda: all(lines(home / "out.jsonl") >= 50 for home in homes))
        until(lambda: time.monotonic() > surveyed)
        for each in subjects:
            fleet.running[each.name].terminate()
        until(lambda: all(fleet.running[each.name].poll() is not None for each in subjects))
        model = fleet.folder / subjects[0].name / "model.onnx"
        return max(each.peak_mb for each in meters), max(anonymous), floor_mb(model)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("hapt", type=Path)
    parser.add_argument("--only", nargs="+", choices=TARGETS_MB, default=TARGETS_MB)
    parser.add_argument("--devices", type=int, default=3)
    parser.add_argument("--rounds", type=int, default=60)
    options = parser.parse_args()
    subjects, missed = sorted((options.hapt / "train").iterdir())[: options.devices], False
    for kind in options.only:
        peak, anonymous, floor = measure(kind, subjects, options.rounds)
        print(
            f"{kind}: a peak of {peak:.1f} MB, with up to {anonymous:.1f} anonymous; "
            f"the floor is {floor:.1f}, and the target {TARGETS_MB[kind]}"
        )
        missed |= peak > TARGETS_MB[kind]
    sys.exit(missed)


if __name__ == "__main__":
    main()
