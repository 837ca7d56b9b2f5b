"""The one place that has Covey's version."""

VERSION = "0.2.0"
