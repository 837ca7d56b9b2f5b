"""The job that the benchmarks run on the HAPT activity recordings."""

HAPT_JOB = """\
name = "activity"
[data]
channels = ["ax", "ay", "az", "gx", "gy", "gz"]
target = "activity"
window = 128
stride = 64
[model]
task = "classify"
"""
