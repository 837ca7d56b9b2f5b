"""The layers that a `.py` architecture is built from. docs/zoo.md lists them."""

from covey.graph import front_ends, layers, sound
from covey.graph.front_ends import *  # noqa: F403
from covey.graph.layers import *  # noqa: F403
from covey.graph.sound import *  # noqa: F403

__all__ = []
__all__ += layers.__all__
__all__ += front_ends.__all__
__all__ += sound.__all__
