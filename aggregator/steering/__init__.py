"""An operator's requests: what they are, how they arrive, and their record."""
