"""Every strategy on real data, in one table.

    python -m benchmarks.strategies RESULTS.jsonl --hapt DIR [EXPERIMENT…] [--validate]

Each run is added to RESULTS, and one that is already there is not repeated. --validate leaves the
test subjects alone, and scores on a third of the training ones instead: choose settings with that.
"""

import argparse
import importlib
import pkgutil
from pathlib import Path

from benchmarks.strategies.harness import Harness


def main() -> None:
    names = [each.name for each in pkgutil.iter_modules([str(Path(__file__).parent)])]
    modules = {n: importlib.import_module(f"{__package__}.{n}") for n in names if n != "__main__"}
    experiments = {n: m.EXPERIMENT for n, m in modules.items() if hasattr(m, "EXPERIMENT")}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("experiments", nargs="*", help=f"of: {', '.join(experiments)}")
    parser.add_argument("--hapt", type=Path, required=True, help="a folder with train/ and test/")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--validate", action="store_true")
    args = parser.parse_intermixed_args()
    harness = Harness(args.results, args.hapt, args.seeds, args.validate)
    print("| Fleet | Setting | Result | By seed |\n|---|---|---|---|")
    for name in args.experiments or experiments:
        for row in experiments[name](harness):
            print(row, flush=True)


main()
