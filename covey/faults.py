"""Everything that a device can say is wrong with it: one table of codes, and their sentences.

An error's own text may quote a row or name a file, so it stays in the device's log. What leaves is
a code, some of the job's own names and a count: see `covey.reporting`.
"""

import enum
import re
from dataclasses import dataclass

from covey.errors import CoveyError

SEE_LOG = "On the device, the agent's log and `covey doctor` say more."
_RENAMED = "Check the sensor, or if it was renamed, add its new name to data.aliases."
_KEY = re.compile(r"\b(?:data|model|optimiser|train|privacy|personal|upload|link)\.[a-z_]+\b")
_QUOTED = re.compile(r'"([^"]+)"')
_MOST_SHOWN = 3


class Code(enum.IntEnum):
    """A row is its number on the wire, its sentence, and the phrases that mark an error as its.

    The phrases spare the readers of logs, whose errors are also stored as text, from knowing this
    table. The first row that matches is taken. A number is never used again for another meaning.
    """

    sentence: str
    phrases: tuple[str, ...]

    def __new__(cls, number: int, sentence: str = "", *phrases: str) -> "Code":
        code = int.__new__(cls, number)
        code._value_, code.sentence, code.phrases = number, sentence, phrases
        return code

    OTHER = 0, f"it met a fault. {SEE_LOG}"

    # Its readings give nothing to train on.
    UNUSABLE_LOGS = 1, f"its logs can't be used. {SEE_LOG}"
    SILENT_TOPIC = (
        2,
        "the sensor topic gives no window. Publish JSON objects whose keys are the job's "
        f"channels. {SEE_LOG}",
        "the sensor topic gives no window",
    )
    NO_COLUMN = (
        3,
        "its logs have no column {names}. If they call it something else, add that name to "
        f"data.aliases. {SEE_LOG}",
        "has no column",
    )
    SEVERAL_COLUMNS = (
        4,
        "its logs have several columns that could be {names}. Write the one you mean in full, in "
        f"the job or in data.aliases. {SEE_LOG}",
        "several columns that could be",
    )
    AMBIGUOUS = 5, f"its logs are ambiguous. Set {{keys}} in the job. {SEE_LOG}", "ambiguous"
    EXTRA_CELLS = (
        6,
        "its logs have more cells than column names. If their commas are decimal marks, save them "
        f"with semicolons between the columns. {SEE_LOG}",
        "more cells than column names",
    )
    NEEDS_PYARROW = 7, "its logs are Parquet. Run `pip install pyarrow` on it.", "needs pyarrow"
    NEEDS_EXCEL = 19, "its logs are workbooks. Install the excel extra on it.", '"excel" extra'
    NO_LOGS = (
        8,
        f"it has no logs with readings for every channel. Check its --data. {SEE_LOG}",
        "has no logs with",
        "has no rows",
        "does not exist",
        "is empty",
    )
    NO_LABELS = (
        9,
        "it has no labelled rows. Add labels, or learn without them: "
        'model.task = "anomaly" or "forecast".',
        "has no labelled rows",
    )
    NO_WINDOW = (
        10,
        f"it has no usable window. Collect more data, or lower data.window. {SEE_LOG}",
        "has no usable window",
        "has no window",
        "too few windows",
    )
    TOO_MANY_LABELS = (
        11,
        "it has too many different labels in {names}. If they are measurements, set "
        'model.task = "regress".',
        "different labels",
    )
    NO_KNOWN_CLASS = (
        12,
        "none of its classes is one of the model's. Correct its labels, or add them to "
        f"model.classes. {SEE_LOG}",
        "none of its classes",
    )
    ALL_ANOMALIES = (
        13,
        "its windows are all labelled as anomalies. Label normal rows 0 or leave them empty, or "
        "collect some normal data.",
        "all labelled as anomalies",
    )
    TOO_FEW = (
        14,
        "it has too little data to answer without giving single readings away. It answers once it "
        "has more.",
    )
    WITHHELD = (
        15,
        "it can't use its data, and under secure aggregation only its own log says why. Read that, "
        "or run `covey doctor` on it.",
    )

    # The device itself.
    DISK = (
        20,
        f"its disk fails or is full. Check it. {SEE_LOG}",
        "can't keep",
    )
    MEMORY = 21, "it ran out of memory. Lower optimiser.batch_size, or use a smaller model."
    TOO_NEW = 22, "this agent can't read the fleet's job. Upgrade the agent.", "this agent "
    BAD_RELEASE = 23, f"its smoke test failed. Upgrade onnxruntime. {SEE_LOG}", "smoke test"
    RUNTIME = (
        24,
        "its onnxruntime can't run the model. Upgrade it, check --provider, or if memory ran out, "
        f"lower optimiser.batch_size. {SEE_LOG}",
        "onnxruntime",
        "did not start",
    )
    DIVERGED = (
        25,
        "its training diverged: the loss or the weights turned NaN or infinite. Lower "
        "optimiser.rate, or look for absurd readings.",
        "the loss turned",
        "the weights turned",
    )
    TOO_LARGE = 28, "the model needs more memory than it has free. Propose a smaller one."
    TOO_SLOW_A_MODEL = 29, "the model can't keep up with its readings. Propose a faster one."
    UNSIGNED = 26, "the aggregator did not sign it. Check its token, and any gateway."
    NOT_AS_SIGNED = 27, "the rebuilt file is not the one that was signed"

    INTERRUPTED = (
        110,
        "the job, its readings or its records changed between two turns, so it left that round",
    )

    # Its owner's rules.
    HOURS = 30, "by its owner's policy, it does not work at this hour (--hours)"
    LOAD = 31, "by its owner's policy, it waits while its load is high (--max-load)"
    HEAT = 32, "by its owner's policy, it waits while it is hot (--max-temperature)"
    BATTERY = 33, "by its owner's policy, it waits while its battery is low (--min-battery)"
    ONLY_IF = (
        34,
        "by its owner's policy, its --only-if command says no, or did not finish",
    )
    NO_UPLOADS = 35, "its owner has not given it --allow-upload"
    NO_ACTIVATIONS = (
        111,
        "split learning sends each window's activations and label, and its owner has not given it "
        "--allow-upload",
    )
    REQUIRES_MASKS = (
        36,
        "its owner requires secure aggregation among at least {count} devices. The job needs "
        "privacy.secure_aggregation = true and privacy.min_group = {count}.",
    )
    ONLY_MASKED = 37, "it gives only masked answers"
    REFUSED_JOB = 39, "its owner refuses this job (--refuse-job)"
    LEFT_SUM = 38, f"it left a masked sum. {SEE_LOG}", "left a masked sum"

    # Its sensors, and its live predictions.
    OUT_OF_RANGE = (
        40,
        "its sensor {names} is out of range. Check the sensor and its unit, or list its error code "
        "in data.missing.",
        "has absurd readings",
    )
    ABSENT = (
        41,
        "its sensor {names} is absent: no readings arrive. Check the wiring and the logger.",
    )
    STUCK = 42, "its sensor {names} is stuck: it does not change. Check the sensor."
    READS_LOWER = 43, "{names} reads lower than when its release trained"
    READS_HIGHER = 44, "{names} reads higher than when its release trained"
    VARIES_LESS = 45, "{names} varies less than when its release trained"
    VARIES_MORE = 46, "{names} varies more than when its release trained"
    DRIFTED = 47, "its readings differ from the fleet's; its own log says how"
    UNREADABLE_LOG = (
        48,
        f"its newest log can't be read with the release's settings. {SEE_LOG}",
    )
    UNREADABLE_TIME = (
        49,
        "its payloads have no readable time. Check the publisher, or add the time's new name to "
        "data.aliases.",
    )
    LACKS_COLUMN = (
        50,
        f"{{names}} can't be found in its newest readings. {_RENAMED}",
    )
    NO_LIVE_READINGS = 51, "no live readings arrive: the machine may be idle or off."
    SHORT_RECORDINGS = (
        52,
        "each recording ends before it fills a window: at a gap in time, a missing channel, a step "
        "back in time, or a new log or group. Raise data.gap, or lower data.window. If several "
        "units share the stream, set data.group.",
    )
    TOO_SLOW = 53, "its readings come far more slowly than data.sampling_period. Check the logger."
    ONLY_HISTORY = 56, "the readings that arrive have all been scored before. Check the publisher."
    ONLY_RETAINED = (
        57,
        "only retained messages have come, which are not live readings. Check the publisher.",
    )
    SENSORS_UNREACHABLE = 58, f"the broker of --sensors is unreachable, or refuses it. {SEE_LOG}"
    PREDICTIONS_DENIED = (
        80,
        "the broker denies publishing to --predictions, so they are kept and tried again. Check "
        "its ACL.",
    )
    PREDICTIONS_UNDELIVERED = (
        81,
        f"--predictions can't be reached or written, so they are kept and tried again. {SEE_LOG}",
    )
    PREDICTIONS_DROPPED = 82, "too many waited for --predictions, and the oldest were dropped."
    PREDICTIONS_UNCONFIRMED = (
        83,
        "the broker speaks only MQTT 3.1.1 and does not send predictions back, so it may be "
        "denying them. Let the agent write and read the topic.",
    )

    EVENTS_UNDELIVERED = 84, f"its events can't be delivered, and are kept. {SEE_LOG}"
    SILENT_PIPE = 85, f"its pipe gives no sound that the job can use. Check the recorder. {SEE_LOG}"
    NO_COMING_VALUES = 86, "it lacks the coming values of forecast.known. Put them in coming.csv."
    UNREADABLE_CLIPS = 87, f"its newest files are empty or damaged. {SEE_LOG}"

    # What is left out, while the device goes on.
    STORE_FULL = 60, "its store is full, and has dropped {count} reading(s). Raise data.store_mb."
    LABELS_DROPPED = 65, "{count} of the readings that it has dropped were labelled."
    ROWS_UNUSED = (
        66,
        "it has no room to train on {count} stored row(s). Raise data.store_mb or data.stride.",
    )
    LINES_SKIPPED = 61, f"it could not read {{count}} line(s), cell(s) or payload(s). {SEE_LOG}"
    FILES_SKIPPED = 62, f"it has left out {{count}} file(s) that it can't read. {SEE_LOG}"
    CLASS_WITHOUT_WINDOW = (
        63,
        f"{{count}} of its labelled classes give(s) no window. Lower data.window. {SEE_LOG}",
    )
    UNKNOWN_LABELS = (
        64,
        f"{{count}} of its windows have labels that the model lacks, and are left out. {SEE_LOG}",
    )
    LABELS_UNPLACED = (
        68,
        "it leaves out ranges from `covey label`, as only they or only its logs have a time zone. "
        "Set data.timezone, in the job or for that command.",
    )
    ABSURD_ROWS = (
        59,
        "it leaves out {count} row(s) with absurd readings of {names}. Check the sensor, or list "
        "its error code in data.missing.",
    )
    EVENTS_LEFT_OUT = 69, f"it leaves out {{count}} event(s) that may end a life. {SEE_LOG}"
    LACKS_SENSOR = (
        67,
        "it has no readings of {names}, so it keeps the last release that it can run. If its logs "
        "call that something else, add the name to data.aliases.",
    )

    # What damage to its state folder, or a flood of readings, has cost.
    FILE_REBUILT = 100, "a damaged file in its state folder was rebuilt, with no loss."
    STORE_DAMAGED = (
        101,
        "its store of readings was damaged, and is rebuilt from what could be read and from its "
        f"logs. Check its disk. {SEE_LOG}",
    )
    READINGS_LOST = 102, "damage on its disk lost {count} reading(s) or clip(s) for good."
    SERVING_RECORD_LOST = (
        103,
        "damage on its disk lost its waiting events, its place in the logs, or what it knew of "
        f"its usual readings or its clips. {SEE_LOG}",
    )
    READINGS_DROPPED = (
        104,
        "the broker of --sensors dropped {count} payload(s) that came faster than it could take "
        "them. Put more readings in each, or raise the broker's max_queued_messages.",
    )
    FLOODED = (
        105,
        "it fell far behind the broker of --sensors, which may have dropped payloads. Put more "
        "readings in each, or raise the broker's max_queued_messages.",
    )
    PAYLOADS_TOO_LARGE = 106, "it dropped {count} payload(s) of over 1 MiB. Check the publisher."
    PAYLOADS_UNKEPT = 107, "its disk was too slow or too full to keep {count} payload(s)."

    NO_SITE_BROKER = (
        112,
        "it is not connected to a broker at its site, so it would learn alone if its uplink went "
        "down. Check its --site-broker.",
    )

    # A gateway.
    EMPTY_SITE = 70, "no device at its site is ready. `covey status` on the gateway says why."
    SITE_TROUBLE = (
        72,
        "{count} of its site's devices are silent, make no predictions, or were refused. "
        "`covey status` on the gateway says which.",
    )
    SITE_REFUSED = 71, "most of its site refused it. `covey releases` on the gateway says why."


@dataclass(frozen=True, slots=True)
class Fault:
    """Something that is wrong on a device. As a string, it is a line for the device's own log."""

    code: Code
    names: tuple[str, ...] = ()
    """The columns, classes and job keys that it concerns. Only the job's own are reported."""
    count: int = 0
    """Of lines, files, windows or devices; never a reading. 0 if there is none to give."""
    detail: str = ""
    """Said in the device's log in place of the sentence, and never sent."""

    def __str__(self) -> str:
        return self.detail or self.sentence

    @property
    def sentence(self) -> str:
        """The cause and the fix, without the detail."""
        template = self.code.sentence
        keys = [name for name in self.names if _KEY.fullmatch(name)]
        names = [f'"{name}"' for name in self.names if name not in keys]
        text = template.format(
            names=_listed(names) or "(not named)",
            keys=" or ".join(keys) or "the key that its log names",
            count=f"{self.count:,}" if self.count else "some",
        )
        unsaid = [name for name in (*names[:_MOST_SHOWN], *keys) if name not in text]
        if not unsaid:
            return text
        cause, pointer, _ = text.partition(f" {SEE_LOG}")
        return f"{cause} It concerns {', '.join(unsaid)}.{pointer}"


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - _MOST_SHOWN} more" if len(names) > _MOST_SHOWN else ""
    return ", ".join(names[:_MOST_SHOWN]) + more


class FaultError(CoveyError):
    """An error that knows its code."""

    def __init__(self, fault: Fault) -> None:
        super().__init__(str(fault))
        self.fault = fault


def fault_of(error: Exception, otherwise: Code = Code.OTHER) -> Fault:
    """Any error as a fault, with its own text as the detail."""
    match error:
        case FaultError():
            return error.fault
        case CoveyError(cause=cause, one_line=text):
            code = next((c for c in Code if any(each in cause for each in c.phrases)), otherwise)
            names = dict.fromkeys([*_QUOTED.findall(cause), *_KEY.findall(text)])
            return Fault(code, tuple(names), detail=text)
        case OSError():
            place = error.filename or "the disk"
            return Fault(Code.DISK, detail=f"{place}: {error.strerror}. Check the device's disk.")
        case MemoryError():
            return Fault(Code.MEMORY)
    return Fault(otherwise, detail=str(error))
