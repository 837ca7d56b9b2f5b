"""From the devices' updates to the next weights."""
