"""The keys, masks and sealed shares that follow from a client's seeds, in the sum of four stages.

Seeds have 16 bytes and keys are derived from them, which halves what must be split into shares.
"""

import hashlib

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from unalike.aggregation.secure.fixed_point import MASK_PIECE, Ring, add_mask

SEED_BYTES = 16
KEY_BYTES = 32
PRINT_BYTES = 16
SEALED_BYTES = 2 * SEED_BYTES + 16

_ZEROS = memoryview(bytes(8 * MASK_PIECE))
# Every key seals one text or makes one mask, so the nonces can be fixed.
_NONCE, _COUNTER = bytes(12), bytes(16)


class KeyPair:
    def __init__(self, seed: bytes) -> None:
        self._private = X25519PrivateKey.from_private_bytes(_derive(seed, "key pair"))

    @property
    def public(self) -> bytes:
        return self._private.public_key().public_bytes_raw()

    def secret_with(self, public: bytes) -> bytes:
        """Raises ValueError for a key of low order, with which the secret would be known to all."""
        return self._private.exchange(X25519PublicKey.from_public_bytes(public))


def add_own_mask(vector: Ring, seed: bytes, sign: int) -> None:
    _add_stream(vector, _derive(seed, "own mask"), sign)


def add_pair_mask(vector: Ring, secret: bytes, node: int, other: int) -> None:
    """Add the mask of `node`, which cancels the one that `other` adds."""
    key = _derive(secret, f"mask of {min(node, other)} and {max(node, other)}")
    _add_stream(vector, key, 1 if node < other else -1)


def seal(shares: bytes, secret: bytes, dealer: int, holder: int) -> bytes:
    return _cipher(secret, dealer, holder).encrypt(_NONCE, shares, None)


def unseal(text: bytes, secret: bytes, dealer: int, holder: int) -> bytes | None:
    try:
        return _cipher(secret, dealer, holder).decrypt(_NONCE, text, None)
    except InvalidTag:
        return None


def fingerprint(share: bytes) -> bytes:
    """By this the server knows a true share. One false share would spoil the whole sum."""
    return hashlib.sha256(b"unalike share" + share).digest()[:PRINT_BYTES]


def _cipher(secret: bytes, dealer: int, holder: int) -> ChaCha20Poly1305:
    return ChaCha20Poly1305(_derive(secret, f"shares from {dealer} to {holder}"))


def _derive(secret: bytes, purpose: str) -> bytes:
    return HKDF(SHA256(), KEY_BYTES, salt=None, info=f"unalike {purpose}".encode()).derive(secret)


def _add_stream(vector: Ring, key: bytes, sign: int) -> None:
    stream = Cipher(algorithms.AES(key), modes.CTR(_COUNTER)).encryptor()
    add_mask(vector, lambda _, size: stream.update(_ZEROS[:size]), sign)
