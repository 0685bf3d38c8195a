"""The keys of an encrypted volume, and sealing with them. See docs/internals/format.md#encryption.

Everything is sealed with AES-256-GCM. One key must not seal more than about 2**32 messages under random
nonces, which a large volume would reach. So HKDF-SHA256 derives a key for each object, and a nonce is the
offset in that object.
"""

import base64
import binascii
import re
import secrets
import uuid
import zlib

from ckptfs.errors import KeyRefused
from ckptfs_accel import Buffer

TAG_BYTES = 16
_KEY_BYTES = _SALT_BYTES = 32
_MAGIC = b"ckptfs-sealed"
_HEAD_BYTES = len(_MAGIC) + 32 + 4
_PREFIX = "ckptfs-key-"
_AS_TEXT = re.compile(rf"(?:{_PREFIX})?([0-9a-fA-F]{{64}})|([A-Za-z0-9+/]{{43}}=)")


class Locked(KeyRefused):
    """A volume is encrypted, and no key was given."""

    def __init__(self, what: str, volume: str) -> None:
        super().__init__(
            f"{what} is encrypted, and no key was given. "
            "Pass --key-file FILE, or set CKPTFS_KEY or key_command."
        )
        self.volume = volume


def _derive(secret: bytes, purpose: str, salt: bytes | None = None) -> bytes:
    from cryptography.hazmat.primitives.hashes import SHA256  # Slow to import, and often not needed.
    from cryptography.hazmat.primitives.kdf.hkdf import HKDF

    return HKDF(SHA256(), _KEY_BYTES, salt, f"ckptfs {purpose}".encode()).derive(secret)


class ObjectKey:
    """The key of one object. No two pieces may ever be sealed at the same offset."""

    def __init__(self, secret: bytes, purpose: str, salt: bytes | None = None) -> None:
        from cryptography.exceptions import InvalidTag
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM

        self._aead, self._invalid = AESGCM(_derive(secret, purpose, salt)), InvalidTag

    def seal(self, offset: int, piece: Buffer) -> bytes:
        return self._aead.encrypt(offset.to_bytes(12), piece, None)

    def unseal(self, offset: int, sealed: Buffer) -> bytes | None:
        """Return None unless these very bytes were sealed with this key at this offset."""
        try:
            return self._aead.decrypt(offset.to_bytes(12), sealed, None)
        except self._invalid:
            return None


def _seal_whole(secret: bytes, purpose: str, data: Buffer) -> bytes:
    """Seal an object that may be written again with other bytes, so that its name alone cannot give a key."""
    salt = secrets.token_bytes(_SALT_BYTES)
    return salt + ObjectKey(secret, purpose, salt).seal(0, data)


def _unseal_whole(secret: bytes, purpose: str, sealed: Buffer) -> bytes | None:
    view = memoryview(sealed)
    return ObjectKey(secret, purpose, bytes(view[:_SALT_BYTES])).unseal(0, view[_SALT_BYTES:])


def _head(volume: bytes) -> bytes:
    return _MAGIC + volume + zlib.crc32(volume).to_bytes(4)


def sealed_for(data: Buffer) -> str | None:
    """Return the id of the volume if this is a sealed object. It needs no key, and proves nothing."""
    volume = bytes(data[len(_MAGIC) : _HEAD_BYTES - 4])
    return volume.decode(errors="replace") if data[:_HEAD_BYTES] == _head(volume) else None


class VolumeKey:
    """The secret from which the keys of all of a volume's objects come. It never changes."""

    def __init__(self, volume: str, secret: bytes) -> None:
        self.volume, self.secret = volume, secret

    @classmethod
    def for_new_volume(cls) -> "VolumeKey":
        return cls(uuid.uuid4().hex, secrets.token_bytes(_KEY_BYTES))

    def seal(self, name: str, data: Buffer) -> bytes:
        """Seal an object, so that it opens only under this name."""
        return _head(self.volume.encode()) + _seal_whole(self.secret, f"object {name}", data)

    def unseal(self, name: str, sealed: Buffer) -> bytes | None:
        if sealed_for(sealed) != self.volume:
            return None
        return _unseal_whole(self.secret, f"object {name}", memoryview(sealed)[_HEAD_BYTES:])

    def for_pack(self, name: str) -> ObjectKey:
        """Return a pack's key. It needs no salt, since a pack's name is random and never has other bytes."""
        return ObjectKey(self.secret, f"pack {name}")


class HolderKey:
    """A key that a person or a service holds. It wraps the volume's key, and seals nothing else."""

    def __init__(self, secret: bytes) -> None:
        self._secret = secret
        self.id = _derive(secret, "holder id")[:8].hex()
        """Safe to show."""

    def wrap(self, key: VolumeKey) -> bytes:
        return _seal_whole(self._secret, f"volume key {key.volume}", key.secret)

    def unwrap(self, volume: str, wrapped: bytes) -> VolumeKey | None:
        secret = _unseal_whole(self._secret, f"volume key {volume}", wrapped)
        return VolumeKey(volume, secret) if secret else None


def new_key_text() -> str:
    return _PREFIX + secrets.token_hex(_KEY_BYTES)


def looks_like_a_key(text: str) -> bool:
    return bool(re.match(f"{_PREFIX}[0-9a-f]{{32}}", text.strip()) or _AS_TEXT.fullmatch(text.strip()))


def parse_key(data: bytes) -> HolderKey | None:
    """Read 256 bits in hex or base64. A passphrase is no key: it could be guessed from the bucket."""
    found = _AS_TEXT.fullmatch(data.decode("utf-8-sig", errors="replace").strip())
    if found is None:
        return None
    return HolderKey(binascii.unhexlify(found[1]) if found[1] else base64.b64decode(found[2]))
