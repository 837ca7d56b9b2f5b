"""What a start's flags changed, kept so that a later start without them changes nothing back."""

from collections.abc import Mapping

from aggregator.audit import audit_settings, changes_between
from aggregator.controls import Override
from covey.state.records import Records

OVERRIDES = "overrides"
BY_FLAGS = "a start's flags"
_FLAGS = "flags"


def read_overrides(records: Records) -> dict[str, Override]:
    return records.get(OVERRIDES, dict[str, Override]) or {}


def standing_flags(
    records: Records, given: Mapping[str, tuple[str, ...]], unset: tuple[str, ...], now: float
) -> dict[str, tuple[str, ...]]:
    """Each flag's values: those given, or else the last start's. Names are without dashes."""
    last = records.get(_FLAGS, dict[str, tuple[str, ...]])
    kept = {name: values for name, values in (last or {}).items() if name not in unset}
    flags = {name: values or kept.get(name, ()) for name, values in given.items()}
    records.put(_FLAGS, flags)
    if last is not None:
        old, new = ({f"--{k}": " ".join(v) for k, v in e.items() if v} for e in (last, flags))
        audit_settings(records, changes_between(old, new), BY_FLAGS, now)
    return flags
