"""A device's place in its fleet: its key, conversation and budget. Start at `session.py`."""
