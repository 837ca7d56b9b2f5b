"""The pages that are written from the code. A test fails when one is out of date."""

from docs.references import api, commands, job_file, metrics, python, wire, zoo

PAGES = {
    "commands.md": commands.reference,
    "job-file.md": job_file.reference,
    "zoo.md": zoo.reference,
    "python-reference.md": python.reference,
    "api.md": api.reference,
    "metrics.md": metrics.reference,
    "wire.md": wire.reference,
}
