"""Keys that can't work together. Each is a row: when it applies, the reason, and the fix."""

Row = tuple[object, str, str]
