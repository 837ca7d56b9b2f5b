"""What `covey export` makes of a model: the same in int8, or C for a microcontroller."""
