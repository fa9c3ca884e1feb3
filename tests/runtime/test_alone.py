"""The runtime's package, with nothing beside it that its own pyproject.toml does not name."""

import subprocess
import sys
import tomllib
from pathlib import Path

from tests.releases.stored import RELEASED

ROOT = Path(__file__).parents[2]
ABSENT = ("farm", "workers", "passes", "ray", "iree.compiler", "onnx", "onnx_ir", "onnxruntime")
RELEASED_BUNDLES = f"""
import numpy as np, farm_runtime

def refusal(bundle, **feeds):
    try:
        farm_runtime.load({str(RELEASED / "build")!r} + bundle).run(None, feeds)
    except farm_runtime.FarmError as error:
        return str(error)

assert refusal("/lookup", ids=np.ones((2, 5), int)) is None
assert 'node "words" the index 20' in refusal("/lookup", ids=np.full((1, 4), 18))
assert 'node "positions" the index 16' in refusal("/lookup", ids=np.ones((1, 17), int))
print(refusal("/mixed", x=np.ones((5, 8), np.float32)))
"""
"""Prints what a fallback step says."""


def test_guards_need_no_onnxruntime_and_a_fallback_step_names_the_extra():
    program = f"import sys\nsys.modules.update(dict.fromkeys({ABSENT}))\n{RELEASED_BUNDLES}"
    said = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert said.startswith("running the fallback step of Softsign needs onnxruntime")
    assert "compile-farm-runtime[fallback]" in said


def test_a_process_whose_only_bundle_has_no_compiled_code_can_drop_it():
    bundle = str(RELEASED / "build/rejected")
    program = (
        f"import farm_runtime; print(farm_runtime.load({bundle!r}).run(None, {{'x': [-1, 2, 3, 4]}})[0])"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[0. 2. 3. 4.]\n"


def test_the_whole_project_needs_all_that_the_runtime_does():
    whole, own = (
        tomllib.loads((ROOT / p / "pyproject.toml").read_text())["project"] for p in (".", "runtime")
    )
    assert {*own["dependencies"], *own["optional-dependencies"]["fallback"]} <= set(whole["dependencies"])
    assert own["requires-python"] == whole["requires-python"]
