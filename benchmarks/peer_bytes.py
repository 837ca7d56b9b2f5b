"""What each peer sends and receives in a round of its site, as the site grows.

    python -m benchmarks.peer_bytes

The model is the zoo's `cnn`, on made-up logs. Bytes are those of MQTT's packets,
beacons included, over ten rounds.
"""

import sys
import tempfile
from collections import Counter
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from support.fleet import Fleet
from support.logs import make_job, write_fleet

from covey.wire import cost

ROUNDS = 10


def bytes_a_round(logs: Path, peers: int, *settings: str) -> tuple[float, float, int]:
    keys = "aggregate.mode=peer", "peer.after=10", f"peer.rounds={ROUNDS}", "train.steps=2"
    job = make_job(*keys, *settings, devices=peers, architecture="cnn", rounds=1)
    fleet, counts = Fleet(job, write_fleet(logs, peers, rows=60)).finish(), Counter[str]()
    publish = fleet.world.publish_at

    def counted(site, message):
        size = cost.publish_bytes(message.topic, len(message.payload))
        counts["sent"] += size
        counts["received"] += size * len(fleet.world.subscribers[f"{site} {message.topic}"])
        publish(site, message)

    fleet.world.publish_at = counted
    fleet.cut_off(*fleet.devices)
    progress = [each.core.run.talk.progress for each in fleet.devices.values()]
    fleet.until(lambda: all(each.state.rounds == ROUNDS for each in progress), 9999)
    return counts["sent"] / peers / ROUNDS, counts["received"] / peers / ROUNDS, len(fleet.weights)


if __name__ == "__main__":
    print("| Peers | Sent kB | Received kB | Lossless: sent | Received | Weights |")
    for peers in (3, 5, 10, 20, 30):
        with tempfile.TemporaryDirectory() as folder:
            *usual, size = bytes_a_round(Path(folder), peers)
            *lossless, _ = bytes_a_round(Path(folder), peers, "compression.ratio=1")
        cells = " | ".join(f"{each / 1e3:.0f}" for each in (*usual, *lossless))
        print(f"| {peers} | {cells} | {size:,} |", flush=True)
