"""What the fleet is asked beside training: statistics, and windows to label."""
