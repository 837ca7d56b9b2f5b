"""The one place that has Covey's version."""

VERSION = "0.1.0"
