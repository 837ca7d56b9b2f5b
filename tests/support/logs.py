"""Made-up sensor logs: three machine states that differ in level and in how fast they swing."""

import numpy as np

from covey.job_file import parse_job

STATES = ("idle", "run", "stall")

JOB = """\
name = "pumps"
[data]
channels = ["flow", "heat"]
target = "state"
window = 8
stride = 4
held_out = 0.25
[model]
task = "classify"
architecture = "{architecture}"
[train]
rounds = {rounds}
min_devices = {devices}
"""


def job_text(rounds=4, devices=3, architecture="logistic"):
    text = JOB.format(rounds=rounds, devices=devices, architecture=architecture)
    return text.replace('architecture = "None"\n', "")


def make_job(*settings, **shape):
    import tomllib

    return parse_job(tomllib.loads(job_text(**shape)), settings)


def write_log(path, seed=0, rows=200, noise=0.5, labels=STATES):
    """`rows` rows of each state in turn. `labels` is what each state is called in the file."""
    random = np.random.default_rng(seed)
    lines = ["time,flow,heat,state"]
    for state, label in enumerate(labels):
        swing = np.sin(np.arange(rows) * (0.3 + state))
        flow = 10 + 2 * state + swing + random.normal(0, noise, rows)
        heat = 300 + 20 * (state == 1) + random.normal(0, 20 * noise, rows)
        for pair in zip(flow, heat, strict=True):
            lines.append(f"{len(lines) / 10:.1f},{pair[0]:.3f},{pair[1]:.2f},{label}")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join(lines) + "\n")
    return path


def write_fleet(folder, devices=3, first_seed=0, **shape):
    for index in range(devices):
        write_log(folder / f"pump-{index}" / "log.csv", first_seed + index, **shape)
    return folder
