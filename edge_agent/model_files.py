"""Where a device keeps each job's served model: `STATE/jobs/NAME/model.onnx`.

Job 0's is also `STATE/model.onnx`. The files are apart from the records, so that a device whose
records are damaged goes on serving.
"""

import contextlib
import shutil
from pathlib import Path

import msgspec

from covey.state.files import folder_name, make_folder, read_file, write_atomically

MODEL_FILE = "model.onnx"
_MARK = ".job"


class ModelFiles:
    """A reader of a model sees the old file or the new one, never a mixture."""

    def __init__(self, state: Path) -> None:
        self._state = state
        self.names = {0: ""} if (state / MODEL_FILE).exists() else {}
        """Of the jobs that have a model, by number."""
        for mark in state.glob(f"jobs/*/{_MARK}"):
            with contextlib.suppress(OSError, msgspec.DecodeError):
                number, self.names[number] = msgspec.json.decode(
                    mark.read_bytes(), type=tuple[int, str]
                )

    def _folder(self, name: str) -> Path:
        return self._state / "jobs" / folder_name(name)

    def home(self, number: int) -> Path:
        """The folder from which the job is served."""
        return self._folder(self.names[number]) if number else self._state

    def read(self, number: int) -> bytes | None:
        return read_file(self.home(number) / MODEL_FILE) if number in self.names else None

    def swap(self, number: int, name: str, model: bytes | None) -> None:
        known = self.names.get(number)
        if known and (model is None or known != name):
            shutil.rmtree(self._folder(known), ignore_errors=True)
        if model is None:
            self.names.pop(number, None)
            if not number:
                (self._state / MODEL_FILE).unlink(missing_ok=True)
            return
        folder = self._folder(name)
        make_folder(folder)
        files = {folder / _MARK: msgspec.json.encode((number, name)), folder / MODEL_FILE: model}
        for path, content in (
            files | ({} if number else {self._state / MODEL_FILE: model})
        ).items():
            if read_file(path) != content:
                write_atomically(path, content)
        self.names[number] = name
