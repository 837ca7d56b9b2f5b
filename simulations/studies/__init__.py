"""Many rehearsals of one job: approaches side by side, and sweeps of its settings."""
