"""A job on the aggregator: its rounds, weights and releases. Start at `run.py`."""
