"""From a job and its data's profile to a plan. It runs only on the aggregator."""
