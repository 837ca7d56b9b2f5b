"""The API's operations that the console's own process prepares. Most take a file as their body."""

import tempfile
from pathlib import Path
from typing import NamedTuple

from aggregator.controls import Reply
from covey.errors import InputError
from covey.job.toml_file import MAX_JOB_BYTES
from covey.state.files import folder_name
from covey.wire.fields import MAX_PROPOSAL_BYTES


class Operation(NamedTuple):
    """What one of them takes."""

    about: str
    largest: int
    """Its body, in bytes."""
    query: tuple[str, ...] = ()
    file: str = ""
    """Its body's name, unless the query has one."""


OPERATIONS = {
    "apply": Operation(
        "Add or revise a job, which may name no new file. `dry_run=true` only tells.",
        MAX_JOB_BYTES,
        ("name", "dry_run"),
        "job.toml",
    ),
    "propose": Operation(
        "Make a candidate of an ONNX file of up to 128 MiB.",
        MAX_PROPOSAL_BYTES,
        ("name", "job"),
        "model.onnx",
    ),
    "label": Operation(
        "Send labels from an export of up to 32 MiB. The query may name its columns.",
        32 << 20,
        ("name", "job", "device", "start", "end", "label", "set"),
        "labels.csv",
    ),
    "rotate": Operation("Rotate the keys of a fleet that has no root key.", 2),
}


def carry_out(operation: str, folder: Path, body: bytes, query: dict[str, str], by: str) -> Reply:
    from aggregator import handover, submitting
    from aggregator.job_file import JobFile

    takes = OPERATIONS[operation]
    if query.keys() - takes.query or query.get("dry_run", "true") not in ("true", "false"):
        raise InputError(
            "the query can't be used", f"It takes: {', '.join(takes.query) or 'none'}."
        )
    if operation == "rotate":
        return handover.rotate(folder, None, None, by)
    name, job = folder_name(query.pop("name", "") or takes.file), query.pop("job", None)
    with tempfile.TemporaryDirectory() as scratch:
        (path := Path(scratch, name)).write_bytes(body)
        try:
            if operation == "propose":
                return submitting.propose_model(folder, path, job, by)
            if operation == "label":
                settings = [query.pop("set")] if "set" in query else []
                return submitting.send_labels(folder, path, job, query, by, settings)
            dry_run = query.get("dry_run") == "true"
            return submitting.apply_job(folder, JobFile(path), by, dry_run=dry_run, local=False)
        except InputError as error:
            raise InputError(error.cause.replace(f"{scratch}/", ""), error.fix) from None
