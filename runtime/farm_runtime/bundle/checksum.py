"""The checksum of a bundle's weights. It finds damage, and is no signature: whoever edits a bundle can mend it.

Every load reads all the weights for it, so it is XXH3, which keeps up with memory where CRC-32 and SHA-256 do not.
"""

import os

import xxhash

_CHUNK = 256 << 10
"""It is hashed while it is still in the core's cache."""


def checksum_of(descriptor: int) -> str:
    digest, chunk, offset = xxhash.xxh3_128(), memoryview(bytearray(_CHUNK)), 0
    while length := os.preadv(descriptor, [chunk], offset):
        digest.update(chunk[:length])
        offset += length
    return digest.hexdigest()
