"""A seeded sample of ONNX's node tests. `make test-operators` runs them all."""

import itertools
import random

from benchmarks.operators import ops_by_name, passes_on_onnxruntime, plain_cases, run_cases

SAMPLE = 24


def test_a_sample_is_right_and_mostly_compiled(ray_address, tmp_path):
    plain = plain_cases()
    shuffled = random.Random(0).sample(plain, len(plain))
    cases = list(itertools.islice(filter(passes_on_onnxruntime, shuffled), SAMPLE))
    outcomes = run_cases(cases, ops_by_name(plain), ray_address, tmp_path)
    assert {name: each for name, each in outcomes.items() if each.status in ("wrong", "failed")} == {}
    # The share over all tests is above 70%. A sample this small may stray from that.
    assert sum(each.status == "compiled" for each in outcomes.values()) >= 0.6 * SAMPLE
