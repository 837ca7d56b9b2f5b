"""Prometheus's metrics. The code fixes each label's values: none is a device's or a user's."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import get_args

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
        for name, (about, value) in self._gauges().items():
            if value is not None:
                yield GaugeMetricFamily(f"covey_{name}", about, float(value))
        status = self.status
        yield CounterMetricFamily("covey_rounds", "Rounds merged.", status.round)
        yield CounterMetricFamily(
            "covey_dense_bytes", "What the same exchanges cost in float32.", status.traffic.dense
        )
        ways = {"up": status.traffic.up, "down": status.traffic.down}
        updates = {name: sum(each.updates[name] for each in status.devices) for name in OUTCOMES}
        counters = (
            ("traffic_bytes", "MQTT bytes.", "direction", ways),
            ("updates", "Updates, by what became of them.", "outcome", updates),
            ("dropped_messages", "Messages that were ignored.", "reason", status.dropped),
        )
        for name, about, label, values in counters:
            yield _filled(CounterMetricFamily(f"covey_{name}", about, labels=[label]), values)
        devices = GaugeMetricFamily("covey_devices", "Devices, by state.", labels=["state"])
        yield _filled(devices, status.states)
        about = "What needs a person, in the whole fleet, by kind."
        alerts = dict.fromkeys(KINDS, 0) | Counter(each.kind for each in status.alerts)
        yield _filled(GaugeMetricFamily("covey_alerts", about, labels=["kind"]), alerts)
        about = "The live release's scores on the newest windows that were labelled after it."
        now = {"accuracy": status.live.accuracy, "rmse": status.live.rmse}
        known = {name: value for name, value in now.items() if value is not None}
        yield _filled(GaugeMetricFamily("covey_live_score", about, labels=["metric"]), known)
        about = "The live release's scores on the devices' held-out windows."
        live = next((e for e in self.lineage if e.release and e.release == status.release), None)
        scores = {k: v for k, v in live.metrics.items() if k != "windows"} if live else {}
        yield _filled(GaugeMetricFamily("covey_release_score", about, labels=["metric"]), scores)

    def _gauges(self) -> dict[str, tuple[str, float | None]]:
        status, rollout, privacy = self.status, self.status.rollout, self.status.privacy
        live = status.release or 0, *status.cohorts.values()
        shipped = [each for each in self.lineage if each.release]
        now = status.live
        return {
            "health": (
                "0 is ok, 1 a warning, and 2 failing.",
                get_args(Health).index(status.health),
            ),
            "revision": ("The job's revision.", status.revision),
            "live_windows": ("How many windows the live score is of.", now.windows),
            "live_timestamp_seconds": (
                "When the last of those was labelled.",
                _seconds(now.labelled_at),
            ),
            "release_score_timestamp_seconds": ("When the gate scored it.", _seconds(now.gate_at)),
            "unknown_class_windows": (
                "Windows with a label that the model lacks.",
                sum(status.unknown_classes.values()),
            ),
            "unfamiliar_ratio": (
                "The share of recent windows unlike any in training.",
                now.unfamiliar,
            ),
            "commonest_prediction_ratio": (
                "The commonest class's share of recent predictions.",
                max(now.mix.values(), default=None),
            ),
            "devices_predicting": ("Devices whose predictions were coming.", now.predicting),
            "prediction_timestamp_seconds": (
                "When the last reported one was made.",
                _seconds(now.predicted_at),
            ),
            "privacy_epsilon_total_spent": (
                "The epsilon spent by all jobs.",
                privacy.total_spent if privacy else None,
            ),
            "alive": ("Whether the aggregator's loop turns.", self.health.alive),
            "broker_connected": ("Whether it is connected to its broker.", self.health.connected),
            "rounds_planned": ("The job's rounds; 0 is no end.", status.rounds),
            "last_round_timestamp_seconds": (
                "When the last round was merged.",
                self.rounds[-1].closed if self.rounds else None,
            ),
            "done": ("Whether the job is done.", status.done),
            "paused": ("Whether an operator has paused training.", status.paused),
            "train_loss": ("The last round's training loss.", status.train_loss),
            "release": ("The live release's number; 0 is none.", status.release or 0),
            "release_devices": (
                "Devices that have the live release, or their cohort's.",
                sum(status.serving.get(each, 0) for each in live),
            ),
            "release_held": (
                "Whether a release waits for approval.",
                rollout is not None and rollout.phase == "held",
            ),
            "release_pinned": (
                "Whether a rollback or a pin holds new releases back.",
                status.pinned,
            ),
            "release_rolled_back": (
                "Whether the newest release was rolled back.",
                bool(shipped) and shipped[-1].state == "rolled back",
            ),
            "privacy_epsilon_budget": ("The job's epsilon.", privacy.epsilon if privacy else None),
            "privacy_epsilon_spent": ("The epsilon spent.", privacy.spent if privacy else None),
            "devices_drifting": ("Devices whose live readings have drifted.", status.drifting),
        }


def _seconds(moment: str | None) -> float | None:
    return seconds_of(moment) if moment else None


def _filled(family: GaugeMetricFamily | CounterMetricFamily, values: Mapping[str, float]) -> Metric:
    for label, value in values.items():
        family.add_metric([label], value)
    return family
