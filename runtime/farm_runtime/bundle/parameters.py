"""How weights are named in compiled code, and the layout of IREE's parameter archive (`.irpa`)."""

import struct
from collections.abc import Callable, Sequence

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


class ArchiveLayout:
    """Data first and the index last, so that weights can be copied before it is known which are needed."""

    def __init__(self, end: int = _PAGE) -> None:
        self._end = end

    def reserve(self, length: int) -> int:
        """The offset in the file for that many bytes."""
        offset = _aligned(self._end, _ALIGNMENT)
        self._end = offset + length
        return offset

    def index(self, places: Sequence[tuple[int, int]]) -> list[tuple[int, bytes]]:
        """What is left to write, by offset, given each parameter's offset and length. They may share data."""
        entry_size = _aligned(_ENTRY.size, 16)
        entries = b"".join(
            _ENTRY.pack(
                _ENTRY.size,
                _DATA_ENTRY,
                0,
                number * KEY_LENGTH,
                KEY_LENGTH,
                0,
                0,
                _ALIGNMENT,
                offset - _PAGE,
                length,
            ).ljust(entry_size, b"\0")
            for number, (offset, length) in enumerate(places)
        )
        keys = "".join(map(parameter_key, range(len(places)))).encode()
        at = _aligned(self._end, _ALIGNMENT)
        segments = (at, len(entries), at + len(entries), len(keys), _PAGE, self._end - _PAGE)
        header = _HEADER.pack(b"IRPA", 0, 0, _HEADER.size, 0, 0, len(places), *segments)
        return [
            (0, header),
            (at, (entries + keys).ljust(_aligned(at + len(entries + keys) + 1, _PAGE) - at, b"\0")),
        ]


def is_archive_of(places: Sequence[tuple[int, int]], read: Callable[[int, int], bytes], length: int) -> bool:
    """Whether a file of this length has just the header and index that these parameters give it."""
    if length < _PAGE:
        return False
    end = _PAGE + _HEADER.unpack(read(0, _HEADER.size))[-1]
    if end > length or any(offset < _PAGE or offset + size > end for offset, size in places):
        return False
    return all(read(offset, len(part)) == part for offset, part in ArchiveLayout(end).index(places))


def _aligned(offset: int, alignment: int) -> int:
    return -(-offset // alignment) * alignment
