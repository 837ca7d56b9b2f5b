"""The layers that a `.py` architecture is built from. docs/models.md describes them."""

from covey.graph.layers import *  # noqa: F403
from covey.graph.layers import __all__ as __all__
