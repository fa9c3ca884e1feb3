"""Cache entries, changed in their bytes, under a right checksum in their body, and in their payload."""

import asyncio
import shutil
import zlib

import msgpack

from farm.building.job.linking import Linked
from farm.cache import Cache
from farm.cache.entry_format import FORMAT, MAX_PAYLOAD_BYTES, decode, encode, seal
from farm.cache.store import entry_name
from farm.compiling.memo import Memo
from farm.compiling.shelf import CacheShelf
from farm.model.reliance import Reliance
from tests.readers.current import build_without_compiling
from tests.readers.mutation import NUMBERS, changed_bytes, changed_tree
from tests.releases.stored import RELEASED
from workers.messages.results import AtSize, Compiled, Verdict
from workers.planning.plan import FirstCut, Plan

_RECORDS = {
    "code": Compiled,
    "verdict": Verdict,
    "plan": Plan,
    "link": Linked,
    "reliance": Reliance,
    "size": AtSize,
    "cut": FirstCut,
}
_TOKENS = [
    b"\x91",
    b"\x81\x01",
    b"\x81\x90",
    b"\xdd\xff\xff\xff\xff",
    b"\xdc\x10\x00",
    b"\xc1",
    b"\xd6\xff",
    b"\xa1\xff",
]


class Entries:
    """An input is a key and the file that is found under it."""

    def __init__(self, folder):
        build_without_compiling(folder)
        self._root = folder / "cache"
        self._current = self._stored()
        shutil.copytree(RELEASED / "cache", self._root, dirs_exist_ok=True)
        self._by_kind = {}
        for entry in [*self._current, *(each for each in self._stored() if each.key.kind != "plan")]:
            self._by_kind.setdefault(entry.key.kind, []).append(entry)
        self._loop = asyncio.new_event_loop()
        self._memo = Memo(CacheShelf(Cache(self._root, warn=_fail)), keeps=False)
        deflater = zlib.compressobj(1)
        block = deflater.compress(bytes(1 << 20)) + deflater.flush(zlib.Z_FULL_FLUSH)
        self._bomb = block + block[2:] * (4 * MAX_PAYLOAD_BYTES >> 20)

    def _stored(self):
        return [decode(file.read_bytes(), file.name) for file in sorted(self._root.glob("entries/*/*"))]

    def sound_inputs(self):
        return [(entry.key, encode(entry.key, entry.payload)) for entry in self._current]

    def mutant(self, chance):
        entry = chance.choice(self._by_kind[chance.choice(sorted(self._by_kind))])
        key, body = entry.key, [entry.key.kind, dict(entry.key.ingredients), zlib.compress(entry.payload, 1)]
        if chance.random() < 0.0002:
            return key, seal(FORMAT, msgpack.packb([*body[:2], self._bomb]))
        match chance.randrange(9):
            case 0:
                return key, changed_bytes(chance, encode(key, entry.payload), _TOKENS)
            case 1:
                return key, _packed(changed_tree(chance, msgpack.unpackb(encode(key, entry.payload))))
            case 2:
                return key, seal(chance.choice([*NUMBERS[:8], None, "1", 0.5]), msgpack.packb(body))
            case 3:
                return key, seal(FORMAT, changed_bytes(chance, msgpack.packb(body), _TOKENS))
            case 4:
                return key, seal(FORMAT, _packed(changed_tree(chance, body)))
            case 5:
                return key, encode(key, changed_bytes(chance, entry.payload, _TOKENS))
        tree = msgpack.unpackb(entry.payload, strict_map_key=False)
        return key, encode(key, _packed(changed_tree(chance, tree)))

    def read(self, given):
        """A damaged entry is a miss, never an error."""
        key, content = given
        (self._root / entry_name(key.digest)).write_bytes(content)
        return self._loop.run_until_complete(self._memo.read(key, _RECORDS[key.kind])) is not None


def _packed(tree):
    return msgpack.packb(tree, default=lambda _: 0)  # For an integer below its range.


def _fail(warning):
    raise AssertionError(warning)
