"""What a rehearsal leaves in its `--out` folder, and which earlier files it may replace."""

import tempfile
from collections.abc import Iterable
from pathlib import Path

from aggregator.monitoring.tensorboard import EventLog
from covey.errors import InputError
from covey.outputs import Outputs, is_listed
from covey.predictor import metadata_of
from covey.state.files import read_file
from covey.state.records import Records

MODEL, CANDIDATE, PAGE = "model.onnx", "candidate.onnx", "report.html"
OWN_MODEL = "devices/{}.onnx"
FINAL_FILES = MODEL, CANDIDATE, "tensorboard/events.*.covey"
"""Of `covey simulate` and `covey demo` alike."""


def check_apart(out: Path, *logs: Path | None) -> None:
    for folder in filter(None, logs):
        if folder.is_dir() and out.resolve().is_relative_to(folder.resolve()):
            raise InputError(
                f"what is written to {out} would be taken for a device's logs next time",
                f"Give --out a folder outside {folder}.",
            )


def rehearsal_outputs(out: Path, inputs: Iterable[Path], *, own_models: bool) -> Outputs:
    def before_manifests(path: Path) -> bool:
        """The page was written last, so a newer file is not of that run."""
        page = read_file(out / PAGE) or b""
        return (
            b" Covey rehearsal</title>" in page
            and not is_listed(out, PAGE)
            and page.endswith(b"</html>\n")
            and (out / PAGE).stat().st_mtime_ns >= path.stat().st_mtime_ns
            and (path.suffix != ".onnx" or is_release(path))
        )

    patterns = [*FINAL_FILES, PAGE, *[OWN_MODEL.format("*")] * own_models]
    return Outputs(out, "simulate", patterns, inputs=inputs, is_ours=before_manifests)


def is_release(path: Path) -> bool:
    return "covey.release" in metadata_of(read_file(path))


def event_files(records: Records) -> dict[str, bytes]:
    """TensorBoard's files for a finished run."""
    with tempfile.TemporaryDirectory(prefix="covey-") as folder:
        EventLog(Path(folder)).catch_up(records)
        return {f"{x.parent.name}/{x.name}": x.read_bytes() for x in Path(folder).glob("*/*")}
