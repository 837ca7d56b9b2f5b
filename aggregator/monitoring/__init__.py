"""What an operator is shown, read from the aggregator's records alone."""
