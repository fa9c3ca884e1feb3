import os

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

import numpy as np
import pytest

from benchmarks.standing_ray import standing_ray
from tests.harness.building import Lab
from tests.harness.shop import Shop


@pytest.fixture(scope="session")
def ray_address():
    """One Ray for all the tests that are not about starting one."""
    with standing_ray() as address:
        yield address


@pytest.fixture
def lab(tmp_path, request):
    """Builds in a folder and a cache of the test's own. Ray starts only if the test asks for its address."""
    return Lab(tmp_path, lambda: request.getfixturevalue("ray_address"))


@pytest.fixture(scope="session")
def shop(tmp_path_factory):
    return Shop(tmp_path_factory.mktemp("bundles"))


@pytest.fixture(scope="session")
def embedder(shop):
    """Token ids through a table of 100 rows and a matrix: lengths 2 and 4, and any length."""
    random = np.random.default_rng(0)
    model = shop.save(
        """g (int64[n] ids) => (float[n,256] y) {
            e = Gather(table, ids)
            y = MatMul(e, w)
        }""",
        {
            "table": random.standard_normal((100, 256), np.float32),
            "w": random.standard_normal((256, 256), np.float32) / 16,
        },
    )
    return shop.build(model, variants=[{"n": "dynamic"}, {"n": [2, 4]}], options={"share_lengths": False})
