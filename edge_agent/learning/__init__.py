"""The slow work that the core asks for. Start at `worker.py`."""
