"""A job on a device. `run.py` decides, with no I/O, and `worker.py` does the slow work."""
