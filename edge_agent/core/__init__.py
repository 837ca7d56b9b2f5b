"""The agent's state machine, which does no I/O. Start at `agent.py`."""
