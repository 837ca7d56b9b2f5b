"""`covey doctor`: whether a device can take part, and what to fix."""
