"""The linear algebra of a solved head. `covey.algorithms.ridge` runs it on a fleet."""
