"""Brings an older state folder's records to the newest format. `migrate_rows` does its readings.

A migration works on plain values, not on today's record types, which will change again. It runs in
one transaction with the change of the folder's version, so it happens once, or not at all.
"""

import hashlib
import lzma
import re
from collections.abc import Iterable
from typing import Any, cast

import msgspec

from covey.state.records import Records

_FLEETS_FIELDS = (
    *("address", "name", "key", "ticket", "gateway", "login", "revoked", "conflict", "conflict_at"),
    *("boots", "heard", "sent", "last_contact", "silent", "back_at", "cloned_until", "tags"),
    *("version", "device_count", "may_upload", "receipt", "unacknowledged", "usage", "needs_bytes"),
    "traffic",
)
_REPORTED_FIELDS = (
    *("setup", "weights", "release", "windows", "wants_snapshot", "queries_only", "reason"),
    *("drift", "refused"),
)
_SESSIONS_OWN = "session", "meter", "setbacks"
_NO_JOB = "a gateway that has no job yet"
_KIT_FILTERS = [{"id": lzma.FILTER_LZMA2, "preset": 9, "dict_size": 1 << 18, "lc": 1, "pb": 0}]
_TRAIN_AND_QUERY = 1, 3
"""Their tags. Each is an array, to which format 2 appends the name of a revision."""
_DECLINE = _QUERY = 3
_UNSAID = "it reported a fault before the upgrade. Its own log says which."
_AGGREGATORS_OWN = (
    "it missed the round's",
    "its update or its",
    "its updates go",
    "its answer was",
)
_QUOTED_REFUSAL = re.compile(r"(refused it)[:;] .*", re.DOTALL)


def migrate(records: Records, owner: str, version: int) -> None:
    if version < 2:
        (_aggregator_to_2 if owner == "aggregator" else _agent_to_2)(records)
    if version < 3:
        _drop_device_texts(records)
        _drop_sum_rounds(records)
        _keep_anomaly_scope(records)
        for prefix in ("", "uplink/"):
            _name_revisions(records, prefix)
        if owner == "aggregator":
            _list_job(records)
        _set_job_apart(records, "uplink/" * (owner == "aggregator"))


def _read(records: Records, key: str) -> Any:
    return records.get(key, cast(type, Any))


def _move(records: Records, old: str, new: str) -> None:
    if (content := records.get_bytes(old)) is not None:
        records.delete(old)
        records.put_bytes(new, content)


def _renamed(fields: dict[str, Any], **names: str) -> dict[str, Any]:
    return {names.get(key, key): value for key, value in fields.items()}


def _rename(records: Records, key: str, **names: str) -> None:
    if (fields := _read(records, key)) is not None:
        records.put(key, _renamed(fields, **names))


def _split_off(fields: dict[str, Any], names: Iterable[str]) -> dict[str, Any]:
    return {name: fields.pop(name) for name in names if name in fields}


def _agent_to_2(records: Records, prefix: str = "") -> None:
    for old, new in (("brief", "settings"), ("kit", "revision"), ("standing", "session")):
        _move(records, prefix + old, prefix + new)
    _rename(records, f"{prefix}outbox", era="restart")


def _aggregator_to_2(records: Records) -> None:
    _agent_to_2(records, "uplink/")
    _move(records, "kit", "revision")
    _move(records, "doorway", "broker")
    _rename(records, "privacy/ledger", terms="calibration")
    for prefix in ("", "cohort/"):
        _rename(records, f"{prefix}progress", era="restart")
        for name in ("velocity", "squares", "residual"):
            _move(records, prefix + name, f"{prefix}algorithm/{name}")
    for key in records.names("landing/"):
        _rename(records, key, task="query")
        _move(records, key, key.replace("landing/", "upload/", 1))
    if facts := _read(records, "facts"):
        records.delete("facts")
        dropped = _split_off(facts, ("garbage", "replayed", "throttled"))
        records.put(
            "fleet", {"id": facts["fleet"], "authority": facts["authority"], "dropped": dropped}
        )
        records.put("run", _split_off(facts, ("done", "paused")))
        records.put("notes", _renamed(facts["notes"], landing="uploads"))
        records.put("instructions", facts["tasks"])
        if facts["authority"] and _read(records, "job")["name"] == _NO_JOB:
            records.delete("job")
    if pipeline := _read(records, "pipeline"):
        records.delete("pipeline")
        records.put(
            "catalogue",
            _split_off(pipeline, ("serials", "numbers", "live", "cohorts", "overruled")),
        )
        records.put("rollout", pipeline)
    for key in records.names("device/"):
        fields = _renamed(_read(records, key), astray="wants_snapshot", heads="device_count")
        fields = _renamed(fields, last_round="last_merged")
        address = fields["address"]
        records.put(key, _split_off(fields, _FLEETS_FIELDS))
        reported = _split_off(fields, _REPORTED_FIELDS)
        records.put(f"participant/{address}", {"address": address, "reported": reported, **fields})
    for key in records.names("poll/"):
        question = _renamed(_read(records, key), task="instruction")
        masked = _read(records, key.replace("poll/", "sum/", 1))
        question["subject"] = masked["subject"] if masked else question["instruction"]
        question["asked"] = masked["asked"] if masked else len(question["chosen"])
        records.put(key, question)
    _keep_data_edit(records)


def _unpacked(kit: bytes) -> Any:
    """The plan and the profile."""
    plain = kit[4:]
    if int.from_bytes(kit[:4]):
        plain = lzma.decompress(plain, lzma.FORMAT_RAW, filters=_KIT_FILTERS)
    return msgspec.msgpack.decode(plain)


def _keep_data_edit(records: Records) -> None:
    """In format 1 an edit to `[data]` reached open rounds and queries with no revision to name it.

    Left as they are, they would go on with the settings from before the edit.
    """
    job, kit, polls = _read(records, "job"), records.get_bytes("revision"), records.names("poll/")
    if not (job and kit and polls):
        return
    (*_, metadata), _ = _unpacked(kit)
    if job["data"] == msgspec.json.decode(metadata["covey.data"]):
        return
    settings = msgspec.json.encode(job["data"])
    name = hashlib.sha256(hashlib.sha256(kit).digest()[:4] + settings).digest()[:4]
    records.put("revisions", [settings.decode()])
    for key in (*polls, *records.names("sum/")):
        record = _read(records, key)
        for field in record.keys() & {"subject", "instruction"}:
            if record[field][0] in _TRAIN_AND_QUERY:
                record[field].append(name)
        records.put(key, record)


def _drop_device_texts(records: Records) -> None:
    """Before format 3 a device said what was wrong in words, which could quote its logs."""
    for key in ("outbox", "uplink/outbox"):
        if (held := _read(records, key)) and (answer := held["answer"]) and answer[0] == _DECLINE:
            records.put(key, held | {"answer": answer[:2]})
    for key in records.names("answer/"):
        if (answer := _read(records, key)[0])[0] == _DECLINE:
            records.put(key, [answer[:2]])
    for key in records.names("participant/"):
        fields = _read(records, key)
        said = fields.get("reported", {})
        if said.get("reason"):
            said["reason"] = _UNSAID
        if said.get("refused"):
            said["refused"][1] = _UNSAID
        if fields.get("fault") and not fields["fault"].startswith(_AGGREGATORS_OWN):
            fields["fault"] = _UNSAID
        records.put(key, fields)
    for key in records.names("entry/"):
        entry = _read(records, key)
        if _QUOTED_REFUSAL.search(reason := entry.get("reason", "")):
            records.put(key, entry | {"reason": _QUOTED_REFUSAL.sub(r"\1", reason)})


def _drop_sum_rounds(records: Records) -> None:
    """Format 3 has other sums for k-means and ridge, so a round that was open is asked again."""
    for key in records.names("poll/"):
        subject, name = _read(records, key)["subject"], key.removeprefix("poll/")
        if subject[0] == _QUERY and subject[2] in ("cluster", "ridge"):
            for each in (key, f"sum/{name}", *records.names(f"answer/{name}/")):
                records.delete(each)


def _keep_anomaly_scope(records: Records) -> None:
    """Before format 3 the default was "fleet", and a default was not always stored."""
    for key in ("job", "settings", "uplink/settings"):
        if (job := _read(records, key)) and job["model"]["task"] == "anomaly":
            records.put(key, job | {"anomaly": {"scope": "fleet"} | job.get("anomaly", {})})


def _name_revisions(records: Records, prefix: str) -> None:
    """Before format 3 each later revision had the first one's graph, and was only its settings."""
    if not (later := _read(records, f"{prefix}revisions")):
        return
    first, names = hashlib.sha256(records.need_bytes(f"{prefix}revision")).digest()[:4], []
    for settings in later:
        names.append(hashlib.sha256(first + settings.encode()).digest()[:4])
        content = b"\x01" + msgspec.msgpack.encode((b"", settings))
        records.put_bytes(f"{prefix}revisions/{names[-1].hex()}", content)
    records.put(f"{prefix}revisions", names)


def _list_job(records: Records) -> None:
    """Before format 3 a fleet had one job, which becomes job 0."""
    if job := _read(records, "job"):
        records.put("jobs", [{"number": 0, "name": job["name"]}])
    entries = records.names("entry/")
    classes = _unpacked(records.need_bytes("revision"))[1][2] if entries else []
    for key in entries:
        records.put(key, _read(records, key) | {"classes": classes})
    for key in records.names("device/"):
        fields = _read(records, key)
        account = _split_off(fields, ("receipt", "unacknowledged", "needs_bytes"))
        account["spent"] = sum(map(sum, fields.get("traffic", {}).values()))
        account["spare"] = [*fields.get("usage", ()), *[None] * 4][3]
        behind = _split_off(fields, ["device_count"])
        records.put(key, fields | {"accounts": {0: account}})
        if part := _read(records, key := key.replace("device/", "participant/", 1)):
            records.put(key, part | {"reported": part.get("reported", {}) | behind})


def _set_job_apart(records: Records, prefix: str) -> None:
    for key in records.names(prefix):
        if (name := key.removeprefix(prefix)) not in _SESSIONS_OWN:
            _move(records, key, f"{prefix}job/0/{name}")
