"""The demo's folder: its job and logs, in place of all that an earlier demo left."""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path

from covey.errors import InputError
from covey.outputs import AGENT_STATE, AGGREGATOR_STATE, Outputs, check_state_folder, is_listed
from covey.state.lock import FolderLock, in_use
from simulations.demo import smartwatch
from simulations.outputs import FINAL_FILES, is_release

_MARK = ".covey-demo"
_PATTERNS = "job.toml", *FINAL_FILES, "fleet/**", "test/**", "state/**", "output/**"
_OF_PROCESSES = (
    *("output/aggregator.log", "output/wearer-0[1-8].log"),
    *(f"state/aggregator/{name}" for name in AGGREGATOR_STATE),
    *(f"state/wearer-0[1-8]/{name}" for name in AGENT_STATE),
)
"""These are known by name, as they change whenever `covey serve` opens the run again."""


def lay_out(out: Path, job: str, inputs: Iterable[Path]) -> Outputs:
    """Raises `InputError`, with nothing changed, if anything else is in the way."""
    files = {"job.toml": job.encode(), **smartwatch.logs()}
    marked = (out / _MARK).exists()

    def is_ours(path: Path) -> bool:
        name = path.relative_to(out)
        if name.as_posix() in files:
            own = files[name.as_posix()], smartwatch.JOB.encode(), smartwatch.SOLVED_JOB.encode()
            return path.read_bytes() in own
        if any(fnmatchcase(x.as_posix(), y) for x in (name, *name.parents) for y in _OF_PROCESSES):
            return marked
        before_manifests = marked and not is_listed(out, "job.toml")
        final = any(fnmatchcase(name.as_posix(), pattern) for pattern in FINAL_FILES)
        return before_manifests and final and (path.suffix != ".onnx" or is_release(path))

    outputs = Outputs(out, "demo", _PATTERNS, inputs=inputs, is_ours=is_ours)
    check_state_folder(out, ["lock"])
    FolderLock(out)
    for folder in filter(in_use, out.glob("state/*/")):
        raise InputError(
            f"the earlier demo's {folder} is in use", "Stop that process, or give another --out."
        )
    outputs.clear()
    (out / _MARK).touch()
    outputs.write(files)
    return outputs
