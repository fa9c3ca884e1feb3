"""A scatter must leave the tensor that it starts from as it was."""

import numpy as np
import pytest

from tests.harness.building import Lab

SCATTERS = """g (float[1,{0}] x, int64[{0}] k, int64[1,1] i) => (float[1,{0}] y, int64[{0}] w)
        <float[1,1] u = {{-5}}, int64[1] v = {{-5}}> {{
    s = ScatterElements <axis = 1> (x, i, u)  y = Sub(s, x)
    t = ScatterND(k, i, v)  w = Sub(t, k) }}"""
WITHOUT_THE_COPY = """
from workers.iree_backend.ops import ENTRIES
ENTRIES["ScatterElements"] = ENTRIES["GatherElements"]
"""


@pytest.mark.parametrize("dim", ["n", "4"])
def test_a_later_cluster_reads_the_tensor_unchanged(lab, dim):
    built = lab.build(SCATTERS.format(dim), opt_out=["Sub"])
    assert built.fallback_ops == ["Sub", "Sub"]
    built.assert_agrees({"x": np.ones((1, 4), np.float32), "k": np.ones(4, np.int64), "i": np.array([[2]])})


def test_the_check_fails_code_that_overwrites_an_input(tmp_path):
    lab = Lab(tmp_path, prelude=WITHOUT_THE_COPY)
    text = "g (float[4] x, int64[1] i, float[1] u) => (float[4] y) { y = ScatterElements(x, i, u) }"
    (fallback,) = lab.build(text, max_retries=0).variant.fallbacks
    assert "overwrote its input 0" in fallback.reason
