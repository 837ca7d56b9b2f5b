"""Prometheus's metrics. The code fixes each label's values: none is a device's or a user's."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, get_args

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from aggregator.console.process import AggregatorHealth
from aggregator.jobs.journal import Round
from aggregator.moments import seconds_of
from aggregator.monitoring.device_status import OUTCOMES
from aggregator.monitoring.health import KINDS, Health
from aggregator.monitoring.lineage import Lineage
from aggregator.monitoring.status import Status

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


@dataclass(eq=False)
class FleetCollector(Collector):
    """Gives Prometheus the fleet's metrics."""

    status: Status
    lineage: list[Lineage]
    rounds: list[Round]
    health: AggregatorHealth

    def exposition(self) -> bytes:
        registry = CollectorRegistry()
        registry.register(self)
        return generate_latest(registry)

    def collect(self) -> Iterator[Metric]:
        for name, row in METRICS.items():
            if (value := row.read(self)) is None:
                continue
            kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            family = kind(f"covey_{name}", row.about, labels=[row.label] if row.label else [])
            for label, number in value.items() if row.label else [("", value)]:
                if number is not None:
                    family.add_metric([label] if row.label else [], float(number))
            yield family


class MetricRow(NamedTuple):
    """`read` gives a number, or with a label one for each of its values. None is left out."""

    about: str
    read: Callable[[FleetCollector], Any]
    label: str = ""


def _seconds(moment: str | None) -> float | None:
    return seconds_of(moment) if moment else None


def _gate_scores(of: FleetCollector) -> dict[str, float]:
    live = (each for each in of.lineage if each.release and each.release == of.status.release)
    return {k: v for each in live for k, v in each.metrics.items() if k != "windows"}


def _rolled_back(of: FleetCollector) -> bool:
    return [each.state for each in of.lineage if each.release][-1:] == ["rolled back"]


def _of_status(about: str, read: Callable[[Status], Any], label: str = "") -> MetricRow:
    return MetricRow(about, lambda of: read(of.status), label)


METRICS = {
    "alive": MetricRow("Whether the aggregator's loop turns.", lambda of: of.health.alive),
    "broker_connected": MetricRow(
        "Whether it is connected to its broker.", lambda of: of.health.connected
    ),
    "health": _of_status(
        "0 is ok, 1 a warning, and 2 failing.", lambda s: get_args(Health).index(s.health)
    ),
    "alerts": _of_status(
        "What needs a person, in the whole fleet, by kind.",
        lambda s: dict.fromkeys(KINDS, 0) | Counter(each.kind for each in s.alerts),
        "kind",
    ),
    "revision": _of_status("The job's revision.", lambda s: s.revision),
    "rounds_total": _of_status("Rounds merged.", lambda s: s.round),
    "rounds_planned": _of_status("The job's rounds; 0 is no end.", lambda s: s.rounds),
    "last_round_timestamp_seconds": MetricRow(
        "When the last round was merged.", lambda of: of.rounds[-1].closed if of.rounds else None
    ),
    "train_loss": _of_status("The last round's training loss.", lambda s: s.train_loss),
    "done": _of_status("Whether the job is done.", lambda s: s.done),
    "paused": _of_status("Whether an operator has paused training.", lambda s: s.paused),
    "devices": _of_status("Devices, by state.", lambda s: s.states, "state"),
    "devices_drifting": _of_status("Devices whose readings have drifted.", lambda s: s.drifting),
    "updates_total": _of_status(
        "Updates, by what became of them.",
        lambda s: {name: sum(each.updates[name] for each in s.devices) for name in OUTCOMES},
        "outcome",
    ),
    "release": _of_status("The live release's number; 0 is none.", lambda s: s.release or 0),
    "release_devices": _of_status(
        "Devices that have the live release, or their cohort's.",
        lambda s: sum(s.serving.get(each, 0) for each in (s.release or 0, *s.cohorts.values())),
    ),
    "release_score": MetricRow("Its scores on held-out windows.", _gate_scores, "metric"),
    "release_score_timestamp_seconds": _of_status(
        "When the gate scored it.", lambda s: _seconds(s.live.gate_at)
    ),
    "release_held": _of_status(
        "Whether a release waits for approval.",
        lambda s: s.rollout is not None and s.rollout.phase == "held",
    ),
    "release_pinned": _of_status(
        "Whether a rollback or a pin holds new releases back.", lambda s: s.pinned
    ),
    "release_rolled_back": MetricRow("Whether the newest release was rolled back.", _rolled_back),
    "live_score": _of_status(
        "The live release's scores on the newest windows that were labelled after it.",
        lambda s: {"accuracy": s.live.accuracy, "rmse": s.live.rmse},
        "metric",
    ),
    "live_windows": _of_status("How many windows the live score is of.", lambda s: s.live.windows),
    "live_timestamp_seconds": _of_status(
        "When the last of those was labelled.", lambda s: _seconds(s.live.labelled_at)
    ),
    "unknown_class_windows": _of_status(
        "Windows with a label that the model lacks.", lambda s: sum(s.unknown_classes.values())
    ),
    "unfamiliar_ratio": _of_status(
        "The share of recent windows unlike any in training.", lambda s: s.live.unfamiliar
    ),
    "commonest_prediction_ratio": _of_status(
        "The commonest class's share of recent predictions.",
        lambda s: max(s.live.mix.values(), default=None),
    ),
    "devices_predicting": _of_status(
        "Devices whose predictions were coming.", lambda s: s.live.predicting
    ),
    "prediction_timestamp_seconds": _of_status(
        "When the last reported one was made.", lambda s: _seconds(s.live.predicted_at)
    ),
    "traffic_bytes_total": _of_status(
        "MQTT bytes.", lambda s: {"up": s.traffic.up, "down": s.traffic.down}, "direction"
    ),
    "dense_bytes_total": _of_status(
        "What the same exchanges cost in float32.", lambda s: s.traffic.dense
    ),
    "dropped_messages_total": _of_status(
        "Messages that were ignored.", lambda s: s.dropped, "reason"
    ),
    "privacy_epsilon_budget": _of_status(
        "The job's epsilon.", lambda s: s.privacy and s.privacy.epsilon
    ),
    "privacy_epsilon_spent": _of_status(
        "The epsilon spent.", lambda s: s.privacy and s.privacy.spent
    ),
    "privacy_epsilon_total_spent": _of_status(
        "The epsilon spent by all jobs.", lambda s: s.privacy and s.privacy.total_spent
    ),
}
