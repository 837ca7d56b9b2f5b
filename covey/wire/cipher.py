"""What messages are sealed with: X25519, HKDF-SHA256 and ChaCha20-Poly1305."""

import os

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from covey.errors import GarbageError

KEY_BYTES = 32
NONCE_BYTES = 12
SEAL_BYTES = NONCE_BYTES + 16


class Cipher:
    """Key agreement and authenticated encryption. The simulator hands in a cheaper subclass."""

    def derive(self, secret: bytes, purpose: bytes) -> bytes:
        return HKDF(SHA256(), KEY_BYTES, None, purpose).derive(secret)

    def public(self, private: bytes) -> bytes:
        return X25519PrivateKey.from_private_bytes(private).public_key().public_bytes_raw()

    def agree(self, private: bytes, public: bytes) -> bytes:
        try:
            peer = X25519PublicKey.from_public_bytes(public)
            return X25519PrivateKey.from_private_bytes(private).exchange(peer)
        except ValueError:  # Too short, or a point that would make the secret known to all.
            raise GarbageError("not an exchange key") from None

    def encrypt(self, key: bytes, content: bytes) -> bytes:
        # A counter would repeat after a restored backup, or on a copy of an SD card.
        nonce = os.urandom(NONCE_BYTES)
        return nonce + ChaCha20Poly1305(key).encrypt(nonce, content, None)

    def decrypt(self, key: bytes, box: bytes) -> bytes:
        """Raises `GarbageError` unless the box was made with that key."""
        try:
            return ChaCha20Poly1305(key).decrypt(box[:NONCE_BYTES], box[NONCE_BYTES:], None)
        except (InvalidTag, ValueError):
            raise GarbageError("wrong seal") from None
