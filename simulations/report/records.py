"""A rehearsal's report, as `--json` prints it and the Python API returns it."""

import html
import math

import msgspec

from aggregator.monitoring.device_status import DeviceStatus, Traffic
from aggregator.monitoring.privacy import PrivacyStatus
from covey.tasks.task import Metrics


class Point(msgspec.Struct, frozen=True):
    """The fleet's score after one round, with the time and the traffic spent by then."""

    round: int
    seconds: float
    """Of virtual time."""
    bytes: int
    value: float


class Curve(msgspec.Struct, frozen=True):
    """A learning curve."""

    metric: str
    points: list[Point]


class Confusion(msgspec.Struct, frozen=True):
    """A confusion matrix."""

    classes: list[str]
    counts: list[list[int]]
    """A row for each true class, and a column for each predicted one."""


class Spread(msgspec.Struct, frozen=True):
    """Each device's own score, by its name."""

    metric: str
    devices: dict[str, float]


class Timeline(msgspec.Struct, frozen=True):
    """One device's anomaly scores in order. Each point is the highest of a few windows."""

    device: str
    windows: int
    threshold: float
    scores: list[float]
    faults: list[bool]


class Bill(msgspec.Struct, frozen=True):
    """Megabytes that a carrier would bill one device for a month."""

    least: float
    median: float
    most: float


class Comparison(msgspec.Struct, frozen=True):
    """One approach at one size of fleet."""

    approach: str
    devices: int
    metrics: Metrics = {}
    device_cpu_seconds: float = 0.0
    cloud_cpu_seconds: float = 0.0
    memory_bytes: int = 0
    """The peak of one process, which holds all the devices."""
    network_bytes: int = 0
    """Both ways, so on small logs the model's download is much of it."""
    windows_per_second: float = 0.0
    """Those trained on, over the cloud's CPU time plus the devices' side by side."""
    note: str = ""
    """Why it has no figures, if it has none."""
    seeds: int = 1
    spreads: Metrics = {}
    """Each metric's standard deviation over the seeds. A solved job has one seed, and none."""


class StepResult(msgspec.Struct, frozen=True):
    """Where a job stood once the fleet had carried out one `--then`."""

    step: str
    result: str
    job: str
    revision: int
    rounds: int
    bytes: int
    """With `rounds`, what the step cost."""
    release: int | None
    serving: dict[int, int]
    """How many devices have each release."""
    metrics: Metrics
    health: str
    notes: list[str]


class SimulationReport(msgspec.Struct, dict=True):
    """What `covey simulate` and `covey demo` print."""

    rounds: int
    model: str
    """The path of the ONNX file."""
    release: int | None
    """None if no candidate passed the gate; `model` is then the last one."""
    metrics: Metrics
    scored_on: str
    """Which windows `metrics` are of."""
    traffic: Traffic
    idle_mb_per_month: float
    notes: list[str]
    devices: list[DeviceStatus]
    privacy: PrivacyStatus | None = None
    page: str | None = None
    """The path of the HTML report."""
    seconds: float | None = None
    """Of virtual time."""
    mb_per_month: Bill | None = None
    curve: Curve | None = None
    confusion: Confusion | None = None
    spread: Spread | None = None
    """The model that each device serves, on its own held-out windows."""
    timelines: list[Timeline] = []
    comparison: list[Comparison] = []
    steps: list[StepResult] = []

    def show_as(self, page: bytes) -> None:
        """Kept, since a later run may replace the file."""
        self.__dict__["_page"] = page.decode()

    def _repr_html_(self) -> str | None:
        """In a frame, so that its styles and the notebook's stay apart."""
        style, page = "width:100%;height:48em;border:0", html.escape(self.__dict__.get("_page", ""))
        return f'<iframe sandbox style="{style}" srcdoc="{page}"></iframe>' if page else None


def headline(metrics: Metrics) -> str:
    """The one figure to judge a model by."""
    names = "accuracy", "rmse", "f1", *metrics
    return next((name for name in names if math.isfinite(metrics.get(name, math.nan))), "")
