"""Which of two jobs lets less out of a device."""

import math
import re

from covey.job import Job
from covey.job.privacy import Privacy

SILENCE = Privacy(secure_aggregation=True, min_group=10**6)
"""What devices are told while training is stopped. No sum is so large, so they give nothing."""

_HEADER = re.compile(r"\s*\[\s*(\w+)")
_OF_PRIVACY = re.compile(r"priva|secure|epsilon|min_group|upload", re.IGNORECASE)


def stricter_keys(job: Job, than: Job) -> list[str]:
    """The keys in which `job` is the stricter, whatever it does with the others."""
    new, old = job.privacy, than.privacy
    masked = new.secure_aggregation and old.secure_aggregation
    noised = new.epsilon is not None and old.epsilon is not None
    stricter = {
        "privacy.secure_aggregation": new.secure_aggregation and not old.secure_aggregation,
        "privacy.min_group": masked and new.min_group > old.min_group,
        "privacy.corrupt": masked and new.corrupt > old.corrupt,
        "privacy.epsilon": (new.epsilon or math.inf) < (old.epsilon or math.inf),
        "privacy.delta": noised and new.delta < old.delta,
        "privacy.clip": noised and (new.clip or math.inf) < (old.clip or math.inf),
        "upload.bytes": job.upload.bytes < than.upload.bytes,
    }
    return [key for key, is_stricter in stricter.items() if is_stricter]


def privacy_lines(text: str) -> list[str]:
    """The lines of a job file that may be meant for privacy. The file need not be valid."""
    lines, section = [], ""
    for line in (each.partition("#")[0].strip() for each in text.splitlines()):
        section = header[1] if (header := _HEADER.match(line)) else section
        if line and _OF_PRIVACY.search(f"{section} {line}"):
            lines.append(line)
    return lines
