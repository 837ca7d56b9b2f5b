"""Vectors of whole numbers that wrap around, their bytes, and the masks that hide them."""

from dataclasses import dataclass

import numpy as np
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from covey.errors import CoveyError

_ONE = 2.0**24
_EXACT = 1 << 52  # As a float, a larger word would be rounded.


def derive(material: bytes, purpose: bytes) -> bytes:
    return HKDF(hashes.SHA256(), 32, None, b"covey " + purpose).derive(material)


def key_from(seed: bytes, purpose: bytes) -> X25519PrivateKey:
    return X25519PrivateKey.from_private_bytes(derive(seed, purpose))


def public_of(key: X25519PrivateKey) -> bytes:
    return key.public_key().public_bytes_raw()


def agree(own: X25519PrivateKey, other: bytes, purpose: bytes) -> bytes:
    """Raises `ValueError` for a key of low order, which would give a secret that anyone knows."""
    return derive(own.exchange(X25519PublicKey.from_public_bytes(other)), purpose)


@dataclass(frozen=True, slots=True)
class Shape:
    """The layout of a masked vector: wide words, then small values of so many bits."""

    words: int
    """How many numbers of 64 bits, in fixed point."""
    values: int = 0
    """How many small ones follow, for an update."""
    bits: int = 8
    word_bytes: int = 8
    """How many of each word's bytes are used: the highest."""

    @property
    def size(self) -> int:
        return self.word_bytes * self.words + -(-self.values * self.bits // 8)

    def levels(self, group: int) -> int:
        """How far from zero a device's values may be, so that no sum of the group's wraps."""
        return (2**self.bits - 1) // (2 * group)


def _folded(values: np.ndarray, edge: int) -> np.ndarray:
    inner = values.clip(-edge, edge)
    return np.asarray(inner - (values - inner))


class MaskedVector:
    """A vector of some shape. Each part wraps at its own modulus."""

    def __init__(self, shape: Shape) -> None:
        self.shape = shape
        self._words = np.zeros(shape.words, "<u8")
        self._values = np.zeros(shape.values, f"<u{1 << max(0, (shape.bits - 1).bit_length() - 3)}")

    @classmethod
    def of(
        cls, shape: Shape, group: int, numbers: np.ndarray, values: np.ndarray
    ) -> "MaskedVector":
        """Raises `CoveyError` if a sum of a group of these could wrap."""
        fits = (np.abs(numbers) < 2.0**62 / _ONE / group).all()
        if not fits or np.abs(values).max(initial=0) > shape.levels(group):
            raise CoveyError("its answer is too large for a masked sum", "Check its logs.")
        tallies = cls(shape)
        unit = 256 ** (8 - shape.word_bytes)
        tallies._words[:] = (np.rint(numbers * _ONE / unit).astype(np.int64) * unit).view(np.uint64)
        tallies._values[:] = values.astype(np.int64).astype(tallies._values.dtype)
        return tallies

    @property
    def numbers(self) -> np.ndarray:
        return self._words.view("<i8") / _ONE

    @property
    def values(self) -> np.ndarray:
        half = 1 << (self.shape.bits - 1)
        return ((self._values.astype(np.int64) + half) & (2 * half - 1)) - half

    def fold(self) -> None:
        """Mirror the outer half of each range into the inner half, where sound sums lie.

        A forged answer can put a sum where it wraps, and there one step from another device would
        move it by the whole range. Folded, two sums are never further apart than their answers.
        """
        words = _folded(self._words.view("<i8"), 1 << 62).clip(-_EXACT, _EXACT)
        self._values[:] = _folded(self.values, 1 << (self.shape.bits - 2))
        self._words[:] = words.view("<u8")

    def mask(self, key: bytes, *, subtract: bool = False) -> None:
        """With AES-256 in counter mode. A key masks one vector, so the counter starts at 0."""
        stream = Cipher(algorithms.AES(key), modes.CTR(bytes(16))).encryptor()
        for part in (self._words, self._values):
            mask = np.frombuffer(stream.update(bytes(part.nbytes)), part.dtype)
            if part is self._words:
                mask = mask << np.uint64(64 - 8 * self.shape.word_bytes)
            (np.subtract if subtract else np.add)(part, mask, out=part)

    def pack(self) -> bytes:
        """The values go a plane of bits at a time."""
        planes = np.empty((self.shape.bits, self.shape.values), np.uint8)
        for bit, plane in enumerate(planes):
            plane[:] = (self._values >> bit) & 1
        words = self._words.view(np.uint8).reshape(-1, 8)[:, -self.shape.word_bytes :]
        return words.tobytes() + np.packbits(planes).tobytes()

    def add(self, packed: bytes) -> None:
        shape = self.shape
        used, rest = np.split(np.frombuffer(packed, np.uint8), [shape.word_bytes * shape.words])
        words = np.zeros((shape.words, 8), np.uint8)
        words[:, -shape.word_bytes :] = used.reshape(-1, shape.word_bytes)
        self._words += words.view("<u8")[:, 0]
        planes = np.unpackbits(rest, count=shape.bits * shape.values)
        for bit, plane in enumerate(planes.reshape(shape.bits, shape.values)):
            self._values += plane.astype(self._values.dtype) << bit
