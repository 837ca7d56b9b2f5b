"""How long a job takes on each kind of link, and what a device pays for it.

python -m simulations.examples.links job.toml logs/
"""

import sys

import covey

job, fleet = sys.argv[1:]
for link in ("lte", "satellite", "nb-iot"):
    report = covey.simulate(job, fleet, scenario={"link": link}, out=f"covey-links/{link}")
    assert report.mb_per_month is not None
    print(f"{link:10} {report.seconds:6.0f} s  {report.mb_per_month.median:.2f} MB a month")
