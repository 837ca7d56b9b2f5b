"""The speed of intake and of a rehearsal, as ratios to another checkout's in the same run.

    git worktree add ../before db7bba9 && cd ../before && make .venv/test.installed && cd -
    python benchmarks/against_checkout.py ../before DATA/hapt [--only intake]

Each side runs its own `large_fleet.py` and `rehearsal.py`. Exits 1 under 4× in wall time.
"""

import argparse
import os
import re
import subprocess
import sys
from pathlib import Path

TARGET = 4


def intake(output):
    """Seconds from when a round's updates are sent until they are stored and merged."""
    laps = re.findall(r"(?m)^round 3: (?:take in|merge) +([\d.]+) +([\d.]+)", output)
    return [sum(map(float, column)) for column in zip(*laps, strict=True)]


def rehearsal(output):
    return [float(re.search(rf"(?m)^(\d+) {unit}", output)[1]) for unit in ("s on", "CPU s:")]


def run(python, checkout, script, *arguments):
    command = [python, checkout / "benchmarks" / script, *map(str, arguments)]
    own = os.environ | {"PYTHONPATH": "", "ORT_DISABLE_TELEMETRY": "1"}
    output = subprocess.run(
        command, cwd=checkout, env=own, stdout=subprocess.PIPE, text=True
    ).stdout
    print(f"{checkout.name}: {script}\n{output}", flush=True)
    return output


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("checkout", type=Path, help="with its environment in .venv")
    parser.add_argument("hapt", type=Path)
    parser.add_argument("--only", nargs="+", choices=["intake", "rehearsal"])
    parser.add_argument("--devices", type=int, default=10_000)
    options, missed = parser.parse_args(), False
    other, here = options.checkout.absolute(), Path(__file__).absolute().parents[1]
    sides = (other / ".venv" / "bin" / "python", other), (sys.executable, here)
    commands = {intake: ["large_fleet.py"], rehearsal: ["rehearsal.py", options.hapt.absolute()]}
    for read, command in commands.items():
        if read.__name__ in (options.only or [read.__name__]):
            theirs, ours = (read(run(*x, *command, "--devices", options.devices)) for x in sides)
            wall, cpu = (a / b for a, b in zip(theirs, ours, strict=True))
            print(f"{read.__name__}: {wall:.1f}× as fast, on {cpu:.1f}× less CPU\n", flush=True)
            missed |= wall < TARGET
    sys.exit(missed)


if __name__ == "__main__":
    main()
