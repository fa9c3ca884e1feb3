"""The bytes of one entry: msgpack of [magic, format, checksum, body].

The body is msgpack of [kind, ingredients, compressed payload], and the checksum is the SHA-256 of the format
and the body. Every later format must keep this envelope, so that a reader can tell "newer" from "damaged".
"""

import hashlib
import zlib
from dataclasses import dataclass
from enum import Enum

import msgpack

from farm.cache.key import ANY_TEXT, Key

FORMAT = 1
MAX_PAYLOAD_BYTES = 256 << 20
_MAGIC = "compile-farm"
HEAD: bytes = b"\x94" + msgpack.packb(_MAGIC)
"""How every entry starts."""


class Unusable(Enum):
    DAMAGED = "damaged"
    NEWER = "written by a newer release"


@dataclass(frozen=True)
class CacheEntry:
    key: Key
    payload: bytes


def encode(key: Key, payload: bytes) -> bytes:
    body = [key.kind, key.ingredients, zlib.compress(payload, level=1)]
    return seal(FORMAT, msgpack.packb(body, unicode_errors=ANY_TEXT))


def seal(format_: int, body: bytes) -> bytes:
    sealed: bytes = msgpack.packb([_MAGIC, format_, _checksum(format_, body), body])
    return sealed


def decode(stored: bytes, digest: str) -> CacheEntry | Unusable:
    """An entry that is sound, but stored under another's `digest`, counts as damaged."""
    try:
        magic, format_, checksum, body = msgpack.unpackb(stored)
        if magic != _MAGIC or checksum != _checksum(format_, body):
            return Unusable.DAMAGED
        if format_ > FORMAT:
            return Unusable.NEWER
        kind, ingredients, compressed = msgpack.unpackb(body, unicode_errors=ANY_TEXT)
        key = Key(kind, dict(ingredients))
        if key.digest != digest:
            return Unusable.DAMAGED
        inflater = zlib.decompressobj()
        payload = inflater.decompress(compressed, MAX_PAYLOAD_BYTES)
        return CacheEntry(key, payload) if inflater.eof else Unusable.DAMAGED
    except (ValueError, TypeError, zlib.error, msgpack.UnpackException):
        return Unusable.DAMAGED


def _checksum(format_: int, body: bytes) -> bytes:
    checksum = hashlib.sha256(msgpack.packb(format_))
    checksum.update(body)
    return checksum.digest()
