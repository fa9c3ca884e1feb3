"""`bundle.json` in both formats. Most changes are given a right checksum, so that they reach what lies behind it."""

import json
import shutil

import farm
from farm_runtime.bundle.format import INDEX, sealed
from tests.readers.current import build_without_compiling
from tests.readers.mutation import changed_bytes, changed_tree
from tests.releases.stored import RELEASED

_WORDS = [
    "length",
    "batch",
    "ids",
    "float32",
    "int64",
    "object",
    "tensor(float)",
    "seq(",
    "cuda",
    "x86_64",
    "0" * 64,
]
_TOKENS = [b"[", b'{"a":', b'"', b"\\ud800", b"9", b"e999", b"NaN", b"-", b"\xef\xbb\xbf", b"\xff"]


class Bundles:
    """An input is a bundle's folder and its index."""

    def __init__(self, folder):
        copies = [shutil.copytree(RELEASED / "build" / name, folder / name) for name in ("lookup", "mixed")]
        self._sound = [
            (each, (each / INDEX).read_bytes()) for each in (*copies, build_without_compiling(folder))
        ]

    def sound_inputs(self):
        return self._sound

    def mutant(self, chance):
        bundle, content = chance.choice(self._sound)
        if chance.random() < 0.2:
            return bundle, changed_bytes(chance, content, _TOKENS)
        tree = changed_tree(chance, json.loads(content), _WORDS)
        return bundle, json.dumps(sealed(tree) if isinstance(tree, dict) else tree).encode()

    def read(self, given):
        bundle, content = given
        (bundle / INDEX).write_bytes(content)
        session = farm.load(bundle)
        session.get_inputs(), session.get_overridable_initializers(), session.get_outputs()
        return True
