"""A job's settings: a typed record for each section of its file. `covey.job_file` reads that."""

from covey.job.schema import Job

__all__ = ["Job"]
