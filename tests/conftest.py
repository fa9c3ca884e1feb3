import os

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

import pytest

from benchmarks.standing_ray import standing_ray
from tests.building import Lab


@pytest.fixture(scope="session")
def ray_address():
    """One Ray for all the tests that are not about starting one."""
    with standing_ray() as address:
        yield address


@pytest.fixture
def lab(tmp_path, request):
    """Builds in a folder and a cache of the test's own. Ray starts only if the test asks for its address."""
    return Lab(tmp_path, lambda: request.getfixturevalue("ray_address"))
