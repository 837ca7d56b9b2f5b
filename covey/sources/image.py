"""Images: JPEG and PNG files, upright, in colour, and resized to one square."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from covey.data import Windows
from covey.errors import InputError
from covey.graph.tensor import Tensor
from covey.job import Job
from covey.job.data import Data
from covey.job.train import Augment
from covey.job.traits import Conflict
from covey.profile import Profile
from covey.sources.clip_source import ClipSource
from covey.sources.clips import Decoder, extra

MOST_PIXELS, MOST_DECODED_PIXELS = 64_000_000, 16_000_000
"""A JPEG is decoded at as little as an eighth of its size, and a PNG whole."""
HOW_TO_GET_A_TRUNK = "docs/images.md shows how to export one."
_CHANNELS = "red", "green", "blue"
_COPY = "Copy or save it again."


class ImageDecoder(Decoder):
    """An image is one window, whose rows are its pixels, from 0 to 1."""

    suffixes, kind = (".jpg", ".jpeg", ".png"), "images"

    def length(self, path: Path, *, growing: bool = False) -> int:
        return len(self.read(path, 0, self.data.window))

    def read(self, path: Path, start: int, count: int) -> np.ndarray:
        try:
            if not path.stat().st_size:
                raise InputError(f"{path} is empty", _COPY)
            pixels = np.asarray(_square(path, self.data.size or 0), np.float32).reshape(-1, 3) / 255
        except InputError:
            raise
        except Exception as error:  # Pillow's errors share no other base.
            cause = getattr(error, "strerror", None) or str(error).replace(f" {str(path)!r}", "")
            raise InputError(
                f"{path} is damaged, or is not JPEG or PNG ({cause:.100})", _COPY
            ) from None
        return np.asarray(pixels[start : start + count])

    def moments(self, sample: Windows) -> tuple[np.ndarray, np.ndarray]:
        """A trunk standardises its own features."""
        return np.zeros(3), np.ones(3)


def _square(path: Path, side: int) -> Any:
    pillow, upright = extra("PIL.Image", "image"), extra("PIL.ImageOps", "image").exif_transpose
    pillow.MAX_IMAGE_PIXELS = None  # type: ignore[attr-defined]  # The limits here are lower.
    with pillow.open(path, formats=("JPEG", "PNG")) as file:
        (width, height), _ = file.size, file.draft("RGB", (2 * side, 2 * side))
        if width * height > MOST_PIXELS or file.width * file.height > MOST_DECODED_PIXELS:
            raise InputError(
                f"{path} is too large: {width:,} × {height:,} pixels",
                f"Keep a JPEG to {MOST_PIXELS:,} pixels, and a PNG to {MOST_DECODED_PIXELS:,}.",
            )
        upright(file, in_place=True)
        image = file
        if image.mode.startswith("I"):  # Converting would clip 16 bits, and not scale them.
            image = pillow.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    image = image.resize((side, side), pillow.Resampling.BILINEAR).convert("RGBA")
    return pillow.alpha_composite(pillow.new("RGBA", image.size, "white"), image).convert("RGB")


class Images(ClipSource):
    """A frozen trunk turns each into features, and the model learns from those."""

    decoder = ImageDecoder

    def defaults(self, data: Mapping[str, Any], labelled: bool) -> dict[str, object]:
        architecture = "probe" if labelled else "pca"
        return {"data.channels": _CHANNELS, "data.size": 224, "model.architecture": architecture}

    def conflicts(self, job: Job) -> Iterator[Conflict]:
        yield from super().conflicts(job)
        yield (
            job.model.is_imported or job.data.rate,
            "a job of images has no data.rate, and no .onnx file as its architecture",
            "Remove it. Give a trunk as model.backbone.",
        )
        yield (
            job.data.channels != _CHANNELS or job.augment not in (Augment(), Augment(balance=True)),
            "an image has the channels red, green and blue, and is not augmented",
            "Remove data.channels and [augment].",
        )

    def facts(self, path: Path) -> dict[str, object]:
        ImageDecoder(Data(channels=_CHANNELS, size=8)).length(path)
        with extra("PIL.Image", "image").open(path) as file:
            return {
                "format": f"{file.format} {file.mode}",
                "width": file.width,
                "height": file.height,
            }

    def front_end(self, windows: Tensor, job: Job, profile: Profile) -> Tensor:
        if not job.model.backbone:
            raise InputError(
                "a job of images needs a trunk: a frozen network that turns each into features",
                f"Name its .onnx file in model.backbone. {HOW_TO_GET_A_TRUNK}",
            )
        return windows
