"""metrics.md, from the kinds of alert and the table of metrics."""

from aggregator.console.metrics import METRICS
from aggregator.monitoring.health import KINDS
from docs.references.records import WRITTEN, table

ALERTS = """\
## Alerts

Each is a `warning`, unless it says otherwise. Stopped, silent and troubled devices are `failing`
once they are half of the fleet.
"""
PROMETHEUS = """\
## Metrics

[Prometheus](integrations.md#prometheus-and-grafana) reads them at `/metrics`. A job's are the first
job's, or with `?job=NAME` another's. No label holds any text of yours, so the series never grow.
"""


def reference() -> str:
    kinds = table(("Kind", "Meaning"), ((f"`{name}`", said) for name, said in KINDS.items()))
    rows = (
        (f"`covey_{name}{f'{{{row.label}}}' if row.label else ''}`", row.about)
        for name, row in METRICS.items()
    )
    metrics = table(("Metric", "Meaning"), rows)
    return "\n".join(["# Alerts and metrics\n", WRITTEN, ALERTS, kinds, PROMETHEUS, metrics])
