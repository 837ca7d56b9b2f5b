"""How a core calls a pure function whose result many devices in one process could share."""

from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    import numpy as np

T = TypeVar("T")


class Memo:
    """Calls the function. The simulator hands in a subclass that remembers results.

    So the function must be pure, and nobody may change what it returns.
    """

    def __call__(self, function: Callable[..., T], *arguments: object) -> T:
        return function(*arguments)

    def rows(
        self, function: "Callable[..., np.ndarray]", keys: "np.ndarray", *arguments: object
    ) -> "np.ndarray":
        """For a function that gives a row for each key, whatever the other keys are."""
        return function(keys, *arguments)


NO_MEMO = Memo()
