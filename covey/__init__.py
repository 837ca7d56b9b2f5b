"""Covey: federated learning for fleets of sensor devices.

The names in `__all__` are the whole Python API, as docs/python-reference.md lists it. Each loads
when it is first used, so a device needs none of the server's packages.
"""

import os
import pkgutil
from typing import Any

# onnxruntime reads this when it is imported. Covey talks to nothing but its broker.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

__all__ = ["Agent", "Client", "CoveyError", "InputError", "Model", "layers", "simulate", "sweep"]

_HOMES = {
    "Agent": "edge_agent.embedded:EmbeddedAgent",
    "Client": "aggregator.client:FleetClient",
    "CoveyError": "covey.errors:CoveyError",
    "InputError": "covey.errors:InputError",
    "Model": "covey.model:Model",
    "layers": "covey.layers",
    "simulate": "simulations.api:simulate",
    "sweep": "simulations.api:sweep",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'covey' has no attribute {name!r}")
    return pkgutil.resolve_name(_HOMES[name])


def __dir__() -> list[str]:
    return __all__
