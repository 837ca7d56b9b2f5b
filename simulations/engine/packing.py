"""Pickles a device's parts, to sleep on disk or to work in another process.

Neither knows what is inside, so the cores and the worker can grow without a change here. What many
devices share, such as the revision, is not copied for each. These pickles never come from a device.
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


def _fixture(key: int) -> object:
    raise pickle.UnpicklingError("only a Packer can unpack this")


def _unpickle(memo: Memo, content: bytes) -> object:
    return memo(pickle.loads, content)


def _reduce_array(array: np.ndarray) -> Any:
    content = bytes_behind(array)
    return array.__reduce_ex__(5) if content is None else (from_bytes, (content,))


class _Sleeper(pickle.Pickler):
    def __init__(self, file: io.BytesIO, by_reference: Reducer) -> None:
        super().__init__(file, 5)
        self._by_reference = by_reference

    def reducer_override(self, value: object) -> Any:
        """Pickle refuses a lambda. One that holds nothing is as good as any other of its code."""
        if type(value) is not FunctionType or "<locals>" not in value.__qualname__:
            return NotImplemented
        if value.__closure__ or value.__defaults__ or value.__kwdefaults__:
            raise pickle.PicklingError(f"{value.__qualname__} holds state")
        return self._by_reference(_LAMBDAS.setdefault(value.__code__, value))


class _Unpickler(pickle.Unpickler):
    fixtures: dict[int, object]

    def find_class(self, module: str, name: str) -> Any:
        if name == _fixture.__name__:
            return self.fixtures.__getitem__
        return super().find_class(module, name)


class Packer:
    """`fixtures` stay where they are. In another process, that one's own stand in for them."""

    def __init__(self, memo: Memo, *others: object) -> None:
        fixtures = memo, *others
        self._fixtures = dict(enumerate(fixtures))
        self._keys = {id(each): key for key, each in self._fixtures.items()}
        common: dict[type, Reducer] = {**copyreg.dispatch_table, np.ndarray: _reduce_array}
        common |= dict.fromkeys(map(type, fixtures), self._by_reference)
        self._staying = common | dict.fromkeys(_SHARED, self._by_reference)
        self._leaving = common | dict.fromkeys(
            _SHARED, lambda x: (_unpickle, (memo, memo(pickle.dumps, x)))
        )

    def _by_reference(self, shared: object) -> Any:
        key = self._keys.setdefault(id(shared), len(self._fixtures))
        self._fixtures[key] = shared
        return _fixture, (key,)

    def pack(self, parts: object, *, leaving: bool) -> bytes:
        file = io.BytesIO()
        pickler = pickle.Pickler(file, 5) if leaving else _Sleeper(file, self._by_reference)
        pickler.dispatch_table = self._leaving if leaving else self._staying
        pickler.dump(parts)
        return file.getvalue()

    def unpack(self, content: bytes) -> Any:
        unpickler = _Unpickler(io.BytesIO(content))
        unpickler.fixtures = self._fixtures
        return unpickler.load()
