"""Small fleets for the manual's worked pages: each file, by its path under `fleet/` or `test/`."""

import io
import wave
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from covey.sources.clips import extra
from simulations.demo import smartwatch

Files = dict[str, bytes]
_DEVICES = ("fleet", 1), ("fleet", 2), ("fleet", 3), ("test", 4)
_START = np.datetime64("2026-03-02T00:00:00")


def _csv(columns: Mapping[str, Any], rows: slice) -> bytes:
    cells = zip(*(np.asarray(each)[rows].astype(str) for each in columns.values()), strict=True)
    return "".join(f"{','.join(line)}\n" for line in (columns, *cells)).encode()


def _alarms() -> Files:
    """Three pumps. Two hours of each are normal, and in the third its pressure falls twice."""
    files, seconds = {}, np.arange(3 * 3600)
    fault = (seconds > 7200) & (seconds % 1800 // 200 == 4)
    for pump in (1, 2, 3):
        noise = np.random.default_rng(pump).normal(0, 1, (3, len(seconds)))
        demand = np.sin(seconds / 40 + pump)
        columns = {
            "time": _START + seconds.astype("m8[s]"),
            "flow": (30 + pump + 4 * demand + 0.3 * noise[0]).round(2),
            "pressure": (5 - 0.5 * demand + 0.05 * noise[1] - 0.6 * fault).round(3),
            "current": (8 + demand + 0.1 * noise[2]).round(2),
        }
        files[f"fleet/pump-{pump}/log.csv"] = _csv(columns, slice(7200))
        files[f"test/pump-{pump}/log.csv"] = _csv(columns | {"fault": 1 * fault}, slice(7200, None))
    return files


def _forecasts() -> Files:
    """Three homes' hourly load, with a morning and an evening peak: 16 weeks, and then 4."""
    files, hours = {}, np.arange(20 * 168)
    for home in (1, 2, 3):
        noise = np.random.default_rng(home).normal(0, 1, len(hours))
        peaks = sum(np.exp(-((hours % 24 - at) ** 2) / 6) for at in (6 + home, 19))
        weather = np.convolve(noise[::-1], np.hanning(72), "same") / 30
        load = home * (0.4 + peaks) * np.exp(weather + 0.15 * noise)
        columns = {"time": _START + hours.astype("m8[h]"), "load": load.round(3)}
        files[f"fleet/home-{home}/meter.csv"] = _csv(columns, slice(16 * 168))
        files[f"test/home-{home}/meter.csv"] = _csv(columns, slice(16 * 168, None))
    return files


def _vibration() -> Files:
    """Four motors of different speeds, at 8 kHz. A worn bearing rings each time it is struck."""
    files, seconds = {}, np.arange(20 * 8000) / 8000
    for part, motor in _DEVICES:
        turns, random = seconds * (24 + motor * 7 % 5), np.random.default_rng(motor)
        ringing = np.exp(-30 * (turns * 3.6 % 1)) * np.sin(2 * np.pi * 2500 * seconds)
        shaft = np.sin(2 * np.pi * turns)
        for state, own in {"healthy": 0, "unbalanced": 0.3 * shaft, "worn": 0.4 * ringing}.items():
            samples, content = 0.1 * shaft + own + random.normal(0, 0.05, len(turns)), io.BytesIO()
            with wave.open(content, "wb") as file:
                file.setparams((1, 2, 8000, 0, "NONE", ""))
                file.writeframes((samples * 2**15).astype("<i2").tobytes())
            files[f"{part}/motor-{motor}/{state}/take.wav"] = content.getvalue()
    return files


def _images() -> Files:
    """Four cameras that see washers, some of which are chipped or rusty."""
    pillow, drawing, files = extra("PIL.Image", "image"), extra("PIL.ImageDraw", "image"), {}
    for part, camera in _DEVICES:
        random = np.random.default_rng(camera)
        for state, number in ((x, n) for x in ("good", "chipped", "rusty") for n in range(20)):
            belt, (x, y) = (40 + 10 * camera,) * 3, random.uniform(52, 76, 2)
            draw = drawing.Draw(image := pillow.new("RGB", (128, 128), belt))
            draw.ellipse((x - 44, y - 44, x + 44, y + 44), belt, "silver", 26)
            for angle in random.uniform(0, 7, {"good": 0, "chipped": 2, "rusty": 8}[state]):
                reach, size, colour = (44, 13, belt) if state == "chipped" else (31, 7, "sienna")
                u, v = x + reach * np.cos(angle), y + reach * np.sin(angle)
                draw.ellipse((u - size, v - size, u + size, v + size), colour)
            image.save(content := io.BytesIO(), "JPEG")
            files[f"{part}/camera-{camera}/{state}/{number}.jpg"] = content.getvalue()
    return files


SAMPLES: dict[str, Callable[[], Files]] = {
    "activity": smartwatch.logs,
    "alarms": _alarms,
    "forecasts": _forecasts,
    "images": _images,
    "vibration": _vibration,
}
