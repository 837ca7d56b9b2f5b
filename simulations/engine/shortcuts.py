"""Cheaper parts that a large rehearsal hands the production code. Results are the same.

Ten thousand simulated devices unpack the same revision, follow the same steps and rebuild the same
release, so they share those results. And nobody forges or reads messages on the virtual network, so
checksums of the same size stand in for signatures and seals, which would take more time than the
codec does.
"""

import functools
import hashlib
import zlib
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from covey.codec import Vector
from covey.codec.vectors import bytes_behind
from covey.errors import GarbageError
from covey.memo import Memo
from covey.predictor import Predictor
from covey.revision import Revision
from covey.wire.cipher import SEAL_BYTES, Cipher
from covey.wire.envelope import Ed25519, Signer
from edge_agent.jobs.runtime import Runtime

T = TypeVar("T")
_MAX_RESULTS = 256
_MAX_BYTES = 48 << 20
_MODELS_REMEMBERED = 2  # A candidate and its rival.
_ENTRY_BYTES = 160
_BY_VALUE = frozenset({bytes, str, int, float, bool, type(None)})


def _checksum(key: bytes, content: bytes) -> bytes:
    return key + zlib.crc32(content).to_bytes(32)


class _Transparent(Cipher):
    def derive(self, secret: bytes, purpose: bytes) -> bytes:
        return hashlib.sha256(secret + purpose).digest()

    def public(self, private: bytes) -> bytes:
        return private

    def agree(self, private: bytes, public: bytes) -> bytes:
        return b""  # A channel's secret also has both public keys.

    def encrypt(self, key: bytes, content: bytes) -> bytes:
        return zlib.crc32(content, zlib.crc32(key)).to_bytes(SEAL_BYTES) + content

    def decrypt(self, key: bytes, box: bytes) -> bytes:
        content = box[SEAL_BYTES:]
        if int.from_bytes(box[:SEAL_BYTES]) != zlib.crc32(content, zlib.crc32(key)):
            raise GarbageError("wrong seal")
        return content


class Checksums(Ed25519):
    """A checksum in place of each signature and seal.

    Every byte count stays exact, and a message for another key or topic is still refused.
    """

    cipher = _Transparent()

    def sign(self, signer: Signer, content: bytes) -> bytes:
        return _checksum(signer.public, content)

    def verify(self, key: bytes, signature: bytes, content: bytes) -> None:
        if signature != _checksum(key, content):
            raise GarbageError("wrong signature")


class _Remembered(NamedTuple):
    result: object
    size: int
    arguments: object
    """Kept, so that no other object can take an id that the key holds."""


class _Results:
    def __init__(self) -> None:
        self.by_key: OrderedDict[Hashable, _Remembered] = OrderedDict()
        self.size = 0

    def add(self, key: tuple[Hashable, ...], result: object, arguments: object) -> None:
        size = sum(len(each) for each in (*key, result) if isinstance(each, bytes))
        size += result.nbytes if isinstance(result, np.ndarray) else 0
        self.by_key[key] = _Remembered(result, size, arguments)
        self.size += size
        while len(self.by_key) > _MAX_RESULTS or (self.size > _MAX_BYTES and len(self.by_key) > 2):
            self.size -= self.by_key.popitem(last=False)[1].size


class SharedMemo(Memo):
    """Remembers the latest results of each function, for one thread."""

    def __init__(self) -> None:
        self._results: dict[Callable[..., Any], _Results] = {}

    def __call__(self, function: Callable[..., T], *arguments: object) -> T:
        try:
            key = tuple([each if type(each) in _BY_VALUE else _key(each) for each in arguments])
        except _MutableError:
            return function(*arguments)
        results = self._results.get(function) or self._results.setdefault(function, _Results())
        if known := results.by_key.get(key):
            results.by_key.move_to_end(key)
            return cast(T, known.result)
        result: Any = function(*arguments)
        if isinstance(result, np.ndarray) and result.dtype == "<f4" and result.ndim == 1:
            result = np.frombuffer(result.tobytes(), "<f4")
        results.add(key, result, arguments)
        return cast(T, result)

    def rows(
        self, function: Callable[..., np.ndarray], keys: np.ndarray, *arguments: object
    ) -> np.ndarray:
        known, wanted = self(_known_rows, function, *arguments), keys.tolist()
        if new := [key for key in wanted if key not in known]:
            known.update(zip(new, function(np.array(new), *arguments), strict=True))
        return np.array([known[key] for key in wanted])


def _known_rows(*call: object) -> dict[int, np.ndarray]:
    return {}


class _MutableError(Exception):
    pass


def _key(argument: object) -> Hashable:
    """Bytes remember their hash, so looking up a shared model again costs nothing."""
    if isinstance(argument, np.ndarray):
        if (content := bytes_behind(argument)) is None:
            raise _MutableError
        return content
    if isinstance(argument, dict):
        return tuple(argument.items())
    if isinstance(argument, list):
        raise _MutableError
    return "id", id(argument)


class RememberingPredictor:
    """A model that scores a window once, however many devices drew it.

    An output's last bit may depend on the window's place in its batch and on that batch's size, so
    it is remembered under both.
    """

    def __init__(self, model: Predictor, window_ids: dict[bytes, int]) -> None:
        self._model, self._ids = model, window_ids
        self._outputs: dict[tuple[int, int, int], bytes] = {}
        self._size = 0
        self._like = np.zeros(0)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def __call__(self, windows: np.ndarray) -> np.ndarray:
        ids, count, content = self._ids, len(windows), windows.tobytes()
        size = len(content) // max(count, 1)
        if not size or (len(ids) + count) * size > _MAX_BYTES or self._size > _MAX_BYTES:
            return self._model(windows)
        keys = [
            (ids.setdefault(content[at * size : (at + 1) * size], len(ids)), at, count)
            for at in range(count)
        ]
        try:
            rows = bytearray().join([self._outputs[key] for key in keys])
        except KeyError:
            self._like = outputs = self._model(windows)
            if len(outputs) == count:
                before = len(self._outputs)
                self._outputs.update(
                    zip(keys, map(np.ndarray.tobytes, outputs[:, None]), strict=True)
                )
                self._size += (len(self._outputs) - before) * (outputs[:1].nbytes + _ENTRY_BYTES)
            return outputs
        return np.frombuffer(rows, self._like.dtype).reshape(count, *self._like.shape[1:])


class SharedRuntime(Runtime):
    """The runtime of all the devices in one thread, which remembers what they have computed."""

    def __init__(self) -> None:
        super().__init__(memo=SharedMemo())
        remembering = functools.partial(RememberingPredictor, window_ids={})
        self._remembering = functools.lru_cache(_MODELS_REMEMBERED)(remembering)

    def predictor(self, revision: Revision, weights: Vector) -> Predictor:
        return cast(Predictor, self._remembering(super().predictor(revision, weights)))
