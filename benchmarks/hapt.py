"""The jobs that the benchmarks run with the `cnn`: on the HAPT recordings, and on the demo's."""

from simulations.demo import smartwatch

HAPT_JOB = """\
name = "activity"
[data]
channels = ["ax", "ay", "az", "gx", "gy", "gz"]
target = "activity"
window = 128
stride = 64
[model]
task = "classify"
architecture = "cnn"
"""
WATCH_JOB = smartwatch.JOB.replace('task = "classify"', 'task = "classify"\narchitecture = "cnn"')
