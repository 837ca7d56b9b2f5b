from aggregator.client import FleetClient as Client
from covey import layers
from covey.errors import CoveyError, InputError
from covey.model import Model
from edge_agent.embedded import EmbeddedAgent as Agent
from simulations.api import simulate, sweep

__all__ = ["Agent", "Client", "CoveyError", "InputError", "Model", "layers", "simulate", "sweep"]
