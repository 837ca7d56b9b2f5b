"""What it costs a disk to keep a sensor topic: the bytes that the store writes, a day. Linux."""

import json
import re
import tempfile
from pathlib import Path

import numpy as np

from covey.data import Payload, ReadingStore
from edge_agent.serving.recording import SAVE_SECONDS

SAVES = 720


def written() -> int:
    """As the kernel counts them: whole pages, each time that they are made dirty."""
    return int(re.findall(r"\bwrite_bytes: (\d+)", Path("/proc/self/io").read_text())[0])


def main() -> None:
    random = np.random.default_rng(0)
    for rate in (1, 10, 100):
        with tempfile.TemporaryDirectory(dir=".") as folder:
            store, before = ReadingStore(Path(folder)), written()
            for save in range(SAVES):
                rows = random.normal(size=(int(rate * SAVE_SECONDS), 6)).round(4).tolist()
                records = (json.dumps(dict(zip("abcdef", row, strict=True))) for row in rows)
                store.add_payloads([Payload("pump", each.encode(), save) for each in records])
            a_day = (written() - before) * 86_400 / (SAVES * SAVE_SECONDS)
            print(f"{rate:>3} payloads a second: {a_day / 1e9:.2f} GB a day")


if __name__ == "__main__":
    main()
