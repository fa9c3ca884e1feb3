"""How weights are named in compiled code, and the layout of IREE's parameter archive (`.irpa`)."""

import struct
from collections.abc import Sequence

SCOPE = "model"
KEY_LENGTH = 8
"""All keys are equally long, so that the linker can swap them without touching the offset tables."""

_HEADER = struct.Struct("<4sHHQQQQ6Q")
_ENTRY = struct.Struct("<QIQ4QQ2Q")
_DATA_ENTRY = 2
_ALIGNMENT = 64
_PAGE = 4096


def parameter_key(index: int) -> str:
    return f"w{index:0{KEY_LENGTH - 1}d}"


def parameter_index(key: str) -> int:
    return int(key[1:])


def archive_layout(lengths: Sequence[int]) -> tuple[bytes, list[int], int]:
    """For parameters of these lengths, keyed by index: the archive's head, their offsets, its length."""
    entries_at = _aligned(_HEADER.size, 16)
    entry_size = _aligned(_ENTRY.size, 16)
    keys_at = entries_at + entry_size * len(lengths)
    keys = "".join(map(parameter_key, range(len(lengths)))).encode()
    storage_at = _aligned(keys_at + len(keys), _PAGE)
    entries, offsets, end = [], [], 0
    for index, length in enumerate(lengths):
        start = _aligned(end, _ALIGNMENT)
        key = (index * KEY_LENGTH, KEY_LENGTH)
        entry = _ENTRY.pack(_ENTRY.size, _DATA_ENTRY, 0, *key, 0, 0, _ALIGNMENT, start, length)
        entries.append(entry.ljust(entry_size, b"\0"))
        offsets.append(storage_at + start)
        end = start + length
    segments = (entries_at, keys_at - entries_at, keys_at, len(keys), storage_at, end)
    header = _HEADER.pack(b"IRPA", 0, 0, _HEADER.size, 0, 0, len(lengths), *segments)
    head = header.ljust(entries_at, b"\0") + b"".join(entries) + keys
    return head, offsets, _aligned(storage_at + end, _PAGE)


def _aligned(offset: int, alignment: int) -> int:
    return -(-offset // alignment) * alignment
