"""hapt's 21 devices behind three gateways, beside the same devices joined directly.

    python -m benchmarks.gateway RESULTS.jsonl --hapt DIR

Compression is at its default on both tiers. Exits 1 if the gateways cost a point or more.
"""

import argparse
import statistics
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from support.gateways import GatewayHost

from benchmarks.strategies.harness import Harness, ResultRow, VirtualFleet, hapt_job
from benchmarks.strategies.recipe import federated


def tiered(harness: Harness, seed: int, sites: int) -> tuple[float, int]:
    devices = harness.devices(seed)
    fleet = VirtualFleet(hapt_job(seed, len(devices)), {})
    hosts = [GatewayHost(fleet.aggregator, f"site-{n}") for n in range(sites)]
    for index, (name, dataset) in enumerate(devices.items()):
        fleet.join(name, dataset, hosts[index % len(hosts)].token())
    return harness.accuracy(fleet.finish().released(), seed), fleet.core.fleet.roster.spent.total()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("--hapt", type=Path, required=True, help="a folder with train/ and test/")
    args = parser.parse_args()
    harness = Harness(args.results, args.hapt, [0, 1, 2], False)
    flat, (ours, spent) = (
        harness.each_seed(federated),
        zip(*harness.each_seed(tiered, 3), strict=True),
    )
    print(ResultRow("Joined directly", "", flat))
    print(
        ResultRow("Three gateways", f"{statistics.mean(spent) / 1e6:.2f} MB on the uplinks", ours)
    )
    return int(statistics.mean(flat) - statistics.mean(ours) >= 0.01)


if __name__ == "__main__":
    sys.exit(main())
