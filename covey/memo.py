"""How a core calls a pure function whose result many devices in one process could share."""

from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


class Memo:
    """Calls the function. The simulator hands in a subclass that remembers results.

    So the function must be pure, and nobody may change what it returns.
    """

    def __call__(self, function: Callable[..., T], *arguments: object) -> T:
        return function(*arguments)


NO_MEMO = Memo()
