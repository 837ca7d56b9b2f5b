"""The fleet: keys, enrolment, presence, transport and budgets. Start at `fleet.py`."""
