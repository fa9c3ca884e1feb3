"""The checksum of a bundle's weights. It finds damage, and is no signature: whoever edits a bundle can mend it.

Every load reads all the weights for it. So it is XXH3, which keeps up with memory where CRC-32 and SHA-256 do not,
and it is taken by blocks, on as many cores as packing the weights will use.
"""

import contextlib
import os
import threading

import xxhash

_BLOCK = 16 << 20
"""Part of the format: the checksum is that of the blocks' checksums."""
_CHUNK = 512 << 10
"""It is hashed while it is still in the core's cache."""
_MOST_THREADS = 8


def checksum_of(descriptor: int) -> str:
    starts = range(0, os.fstat(descriptor).st_size, _BLOCK)
    waiting, digests = iter(starts), dict[int, bytes]()

    def work() -> None:
        with contextlib.suppress(OSError):  # It is met again below, where it can be raised.
            for start in waiting:
                digests[start] = _of_block(descriptor, start)

    count = min(len(starts), os.cpu_count() or 1, _MOST_THREADS)
    threads = [threading.Thread(target=work, daemon=True) for _ in range(count - 1)]
    for thread in threads:
        thread.start()
    work()
    for thread in threads:
        thread.join()
    return xxhash.xxh3_128_hexdigest(b"".join(digests.get(at) or _of_block(descriptor, at) for at in starts))


def _of_block(descriptor: int, start: int) -> bytes:
    digest, chunk, end = xxhash.xxh3_128(), memoryview(bytearray(_CHUNK)), start + _BLOCK
    while start < end and (length := os.preadv(descriptor, [chunk[: end - start]], start)):
        digest.update(chunk[:length])
        start += length
    return digest.digest()
