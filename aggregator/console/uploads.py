"""The API's operations that the console's own process prepares. Most take a file as their body."""

import tempfile
from pathlib import Path

from aggregator.controls import Reply
from covey.errors import InputError
from covey.job.toml_file import MAX_JOB_BYTES
from covey.state.files import folder_name

LARGEST = {"apply": MAX_JOB_BYTES, "propose": 128 << 20, "label": 32 << 20, "rotate": 2}
"""Each one's body, in bytes."""
_QUERIES = {
    "apply": ("name", "dry_run"),
    "propose": ("name", "job"),
    "label": ("name", "job", "device", "start", "end", "label", "set"),
    "rotate": (),
}
_NAMES = {"apply": "job.toml", "propose": "model.onnx", "label": "labels.csv"}


def carry_out(operation: str, folder: Path, body: bytes, query: dict[str, str], by: str) -> Reply:
    from aggregator import handover, submitting
    from aggregator.job_file import JobFile

    if not query.keys() <= {*_QUERIES[operation]} or query.get("dry_run", "true") not in (
        "true",
        "false",
    ):
        takes = ", ".join(_QUERIES[operation]) or "none"
        raise InputError("the query can't be used", f"It takes: {takes}.")
    if operation == "rotate":
        return handover.rotate(folder, None, None, by)
    name, job = folder_name(query.pop("name", "") or _NAMES[operation]), query.pop("job", None)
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
