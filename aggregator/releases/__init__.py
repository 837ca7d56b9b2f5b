"""From a candidate, through the gate and the canaries, to the live release."""
