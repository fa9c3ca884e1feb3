import random
import threading

import pytest

from farm.model.storage import Extent
from farm.output.weights import WeightArchive
from workers.planning.plan import Constant


@pytest.mark.parametrize("seed", range(20))
def test_each_weight_arrives_whole_whether_or_not_its_neighbours_are_copied_with_it(tmp_path, seed):
    rng, tensors = random.Random(seed), []
    for name in "ab":
        (tmp_path / name).write_bytes(rng.randbytes(1 << 16))
        offset = 0
        for _ in range(12):
            offset += rng.choice((0, 0, 0, 64, 7))
            tensors.append(Extent(tmp_path / name, offset, rng.choice((64, 128, 4096, 100))))
            offset += tensors[-1].length
    for _ in range(seed % 4):
        tensors.insert(rng.randrange(len(tensors)), tensors.pop(rng.randrange(len(tensors))))
    archive, path = WeightArchive(tensors), tmp_path / "weights"
    archive.copy_weights(path, threading.Event())
    parameters = archive.lay_out(
        [Constant(name=str(n), dtype=2, shape=(each.length,), weight=n) for n, each in enumerate(tensors)]
    )
    archive.write_rest(path)
    stored = path.read_bytes()
    assert [stored[each.offset :][: each.length] for each in parameters] == [each.read() for each in tensors]
