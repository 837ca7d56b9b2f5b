"""Tells other systems what a fleet does. It only reads the aggregator's records."""
