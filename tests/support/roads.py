"""A made-up road: each sensor reads what the one before it read two rows earlier."""

import json
import tomllib

import numpy as np

from covey.job_file import parse_job

JOB = """\
name = "road"
[data]
channels = ["speed"]
target = "speed"
window = 4
stride = 1
horizon = 2
[model]
task = "forecast"
[train]
rounds = 12
min_devices = {devices}
[graph]
links = {links}
"""
PERIOD = 60


def speeds(sensors=4, rows=400, seed=0):
    walk = 50 + np.random.default_rng(seed).normal(0, 1, rows + 2 * sensors).cumsum()
    return [walk[2 * (sensors - at) :][:rows] for at in range(sensors)]


def lines(values, first=0):
    return "".join(f"{1.7e9 + PERIOD * at:.0f},{x:.3f}\n" for at, x in enumerate(values, first))


def write_road(folder, sensors=4, rows=400, seed=0):
    for at, values in enumerate(speeds(sensors, rows, seed)):
        (folder / f"s{at}").mkdir(parents=True)
        (folder / f"s{at}" / "log.csv").write_text("time,speed\n" + lines(values))
    return folder


def road_text(sensors=4):
    links = [[f"s{at}", f"s{at + 1}", 1.0] for at in range(sensors - 1)]
    return JOB.format(devices=sensors, links=json.dumps(links))


def road_job(*settings, sensors=4):
    return parse_job(tomllib.loads(road_text(sensors)), settings)
