"""Pickles a simulated device's state, to swap it out to disk or to send its work to a pool.

Nothing here knows what is inside, so the cores and the worker can grow without a change here. What
many devices share, such as the revision, is not copied for each. These pickles never come from a
real device.
"""

import copyreg
import io
import pickle
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any

import numpy as np

from covey.codec import from_bytes
from covey.codec.vectors import bytes_behind
from covey.job import Job
from covey.memo import Memo
from covey.revision import Revision
from covey.wire.token import Token

_SHARED = Revision, Job, Token
_LAMBDAS: dict[CodeType, FunctionType] = {}
Reducer = Callable[[Any], Any]


def _reference(key: int) -> object:
    raise pickle.UnpicklingError("only a StatePickler can unpack this")


def _unpickle(memo: Memo, content: bytes) -> object:
    return memo(pickle.loads, content)


def _reduce_array(array: np.ndarray) -> Any:
    content = bytes_behind(array)
    return array.__reduce_ex__(5) if content is None else (from_bytes, (content,))


class _SwapPickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, by_reference: Reducer) -> None:
        super().__init__(file, 5)
        self._by_reference = by_reference

    def reducer_override(self, value: object) -> Any:
        """Pickle refuses a lambda, so one that holds no state is kept by reference instead."""
        if type(value) is not FunctionType or "<locals>" not in value.__qualname__:
            return NotImplemented
        if value.__closure__ or value.__defaults__ or value.__kwdefaults__:
            raise pickle.PicklingError(f"{value.__qualname__} holds state")
        return self._by_reference(_LAMBDAS.setdefault(value.__code__, value))


class _Unpickler(pickle.Unpickler):
    references: dict[int, object]

    def find_class(self, module: str, name: str) -> Any:
        if name == _reference.__name__:
            return self.references.__getitem__
        return super().find_class(module, name)


class StatePickler:
    """Pickles and unpickles state that refers to objects of one process.

    `memo` and `others` are pickled as references. In another process, those resolve to the objects
    that its own `StatePickler` was given, in the same order.
    """

    def __init__(self, memo: Memo, *others: object) -> None:
        local = memo, *others
        self._references = dict(enumerate(local))
        self._keys = {id(each): key for key, each in self._references.items()}
        common: dict[type, Reducer] = {**copyreg.dispatch_table, np.ndarray: _reduce_array}
        common |= dict.fromkeys(map(type, local), self._by_reference)
        self._for_disk = common | dict.fromkeys(_SHARED, self._by_reference)
        self._for_pool = common | dict.fromkeys(
            _SHARED, lambda x: (_unpickle, (memo, memo(pickle.dumps, x)))
        )

    def _by_reference(self, shared: object) -> Any:
        key = self._keys.setdefault(id(shared), len(self._references))
        self._references[key] = shared
        return _reference, (key,)

    def pack(self, parts: object, *, for_pool: bool) -> bytes:
        file = io.BytesIO()
        pickler = pickle.Pickler(file, 5) if for_pool else _SwapPickler(file, self._by_reference)
        pickler.dispatch_table = self._for_pool if for_pool else self._for_disk
        pickler.dump(parts)
        return file.getvalue()

    def unpack(self, content: bytes) -> Any:
        unpickler = _Unpickler(io.BytesIO(content))
        unpickler.references = self._references
        return unpickler.load()
