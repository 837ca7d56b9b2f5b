"""Pickles a simulated device's state, to swap it out to disk or to send its work to a pool.

Nothing here knows what is inside, so the cores and the worker can grow without a change here. What
many devices share, such as the revision, is not copied for each. These pickles never come from a
real device.
"""

import copyreg
import dataclasses
import io
import pickle
import random
from collections.abc import Callable, Iterable
from enum import Enum
from functools import partial
from types import BuiltinFunctionType, FunctionType
from typing import Any, NoReturn

import msgspec
import numpy as np

from covey.codec import Codec, from_bytes
from covey.codec.vectors import bytes_behind
from covey.job import Job
from covey.memo import Memo
from covey.revision import Revision
from covey.wire.token import Token

_SHARED = Revision, Job, Token
_IMMUTABLE = str, frozenset, type, FunctionType, BuiltinFunctionType, Enum
_NUMBERED_MEMO = 3
"""The last protocol that writes out each object's number in the memo."""
_LEARN_EVERY, _MOST_CONSTANTS = 512, 2000
_LARGEST_CONSTANT = 1 << 15
Reducer = Callable[[Any], Any]


def _reference(key: int) -> object:
    raise pickle.UnpicklingError("only a PoolPickler can unpack this")


def _unpickle(memo: Memo, content: bytes) -> object:
    return memo(pickle.loads, content)


def _reduce_array(protocol: int, array: np.ndarray) -> Any:
    content = bytes_behind(array)
    return array.__reduce_ex__(protocol) if content is None else (from_bytes, (content,))


class _Unpickler(pickle.Unpickler):
    references: dict[int, object]

    def find_class(self, module: str, name: str) -> Any:
        if name == _reference.__name__:
            return self.references.__getitem__
        return super().find_class(module, name)


class PoolPickler:
    """Pickles work and its outcomes for another process.

    `memo` and `others` are pickled as references. There, those resolve to the objects that its own
    `PoolPickler` was given, in the same order.
    """

    def __init__(self, memo: Memo, *others: object) -> None:
        self._references = dict(enumerate((memo, *others)))
        keys = {id(each): key for key, each in self._references.items()}
        self._reducers: dict[type, Reducer] = {
            **copyreg.dispatch_table,
            np.ndarray: partial(_reduce_array, 5),
            **{type(x): lambda x: (_reference, (keys[id(x)],)) for x in self._references.values()},
            **dict.fromkeys(_SHARED, lambda x: (_unpickle, (memo, memo(pickle.dumps, x)))),
        }

    def pack(self, parts: object) -> bytes:
        file = io.BytesIO()
        pickler = pickle.Pickler(file, 5)
        pickler.dispatch_table = self._reducers
        pickler.dump(parts)
        return file.getvalue()

    def unpack(self, content: bytes) -> Any:
        unpickler = _Unpickler(io.BytesIO(content))
        unpickler.references = self._references
        return unpickler.load()


class ReplayedRandom(random.Random):
    """Draws as `random.Random` does. It pickles as its seed and a count, and not as 625 words."""

    def __init__(self, seed: str, words: int = 0) -> None:
        self._seed, self._words, self._seeded, self.gauss_next = seed, words, False, None

    def _draw(self, words: int) -> None:
        if not self._seeded:  # Most devices that are swapped in draw nothing.
            self.seed(self._seed)
            super().getrandbits(32 * self._words)
            self._seeded = True
        self._words += words

    def random(self) -> float:
        self._draw(2)
        return super().random()

    def getrandbits(self, k: int, /) -> int:
        self._draw(-(-k // 32))
        return super().getrandbits(k)

    def __reduce__(self) -> tuple[Any, ...]:
        return ReplayedRandom, (self._seed, self._words)


class _UnlistedError(Exception):
    """It holds the object that must be among the constants."""


def _unlisted(shared: object) -> NoReturn:
    raise _UnlistedError(shared)


class SwapPickler:
    """Pickles state that only this process will read back.

    Most of a plain pickle would be what every device has: classes, the names of attributes, the
    job. Those *constants* are numbered once, and each pickle starts with them in its memo.
    """

    def __init__(self, *shared: object) -> None:
        self._constants: dict[int, object] = {}
        """By id, in the order of their numbers."""
        self._packed = 0
        self._last_seen: dict[int, tuple[int, object]] = {}
        self._reducers: dict[type, Reducer] = {
            **copyreg.dispatch_table,
            np.ndarray: partial(_reduce_array, _NUMBERED_MEMO),
            **dict.fromkeys((*_SHARED, Codec), _unlisted),
        }
        self._add(shared)

    def _add(self, constants: Iterable[object]) -> None:
        self._constants |= {id(each): each for each in constants}
        listed = [*self._constants.values()]
        self._writer = pickle.Pickler(io.BytesIO())
        self._writer.memo = {id(each): (at, each) for at, each in enumerate(listed)}
        # An unpickler's memo can only be filled by loading.
        numbers = (at.to_bytes(4, "little") for at in range(len(listed)))
        steps = (pickle.BININT + at + pickle.BINPERSID + pickle.LONG_BINPUT + at for at in numbers)
        self._reader = _ListReader(io.BytesIO(b"".join([*steps, pickle.NONE, pickle.STOP])))
        self._reader.listed = listed
        self._reader.load()

    def pack(self, parts: object) -> bytes:
        while True:
            file = io.BytesIO()
            pickler = pickle.Pickler(file, _NUMBERED_MEMO)
            pickler.dispatch_table, pickler.memo = self._reducers, self._writer.memo
            try:
                pickler.dump(parts)
            except _UnlistedError as error:
                self._add(error.args)
            else:
                self._learn(pickler)
                return file.getvalue()

    def _learn(self, pickler: pickle.Pickler) -> None:
        """Now and then, list what two devices in a row both hold, if it can't be changed."""
        self._packed += 1
        if self._packed % _LEARN_EVERY in (1, 2) and len(self._constants) < _MOST_CONSTANTS:
            before, self._last_seen = self._last_seen, pickler.memo.copy()
            new = (before.keys() & self._last_seen.keys()) - self._constants.keys()
            if found := [before[key][1] for key in new if _is_constant(before[key][1])]:
                self._add(found)

    def unpack(self, content: bytes) -> Any:
        unpickler = pickle.Unpickler(io.BytesIO(content))
        unpickler.memo = self._reader.memo
        return unpickler.load()


class _ListReader(pickle.Unpickler):
    listed: list[object]

    def persistent_load(self, number: int) -> object:
        return self.listed[number]


def _is_constant(value: object) -> bool:
    if isinstance(value, np.ndarray):
        return bytes_behind(value) == b""
    if isinstance(value, bytes):
        return len(value) <= _LARGEST_CONSTANT
    if isinstance(value, msgspec.Struct):
        return value.__struct_config__.frozen
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return bool(value.__dataclass_params__.frozen)  # type: ignore[attr-defined]
    return isinstance(value, _IMMUTABLE)
