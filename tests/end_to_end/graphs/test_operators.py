"""A seeded sample of ONNX's node tests. `make test-operators` runs them all."""

import itertools
import random

from benchmarks.operators import LEAST_COMPILED, ops_by_name, passes_on_onnxruntime, plain_cases, run_cases

SAMPLE = 24


def test_a_sample_is_right_and_mostly_compiled(ray_address, tmp_path):
    plain = plain_cases()
    shuffled = random.Random(0).sample(plain, len(plain))
    cases = list(itertools.islice(filter(passes_on_onnxruntime, shuffled), SAMPLE))
    outcomes = run_cases(cases, ops_by_name(plain), ray_address, tmp_path)
    assert {name: each for name, each in outcomes.items() if each.status in ("wrong", "failed")} == {}
    assert [name for name, each in outcomes.items() if each.unchecked] == []
    fallen = {name: each.detail for name, each in outcomes.items() if each.status != "compiled"}
    assert len(fallen) <= (1 - LEAST_COMPILED) * SAMPLE, fallen
