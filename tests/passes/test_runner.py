import onnx_ir as ir
import pytest

from passes.runner import PassRunner
from passes.timer import PassTimer
from tests.harness.building import parse


def test_times_add_up_by_name_across_timers():
    first, second = PassTimer(), PassTimer()
    first.merge({"a": 1e-9, "b": 2.0})
    second.merge({"a": 1.0})
    first.merge(second.seconds)
    assert first.seconds == {"a": 1.000000001, "b": 2.0}
    assert second.seconds == {"a": 1.0}


def test_a_pass_that_fails_is_still_timed():
    runner = PassRunner()
    with pytest.raises(KeyError), runner.running("failing"):
        raise KeyError
    assert list(runner.timer.seconds) == ["failing"]


@pytest.mark.parametrize("dumping", [False, True])
def test_a_dump_shows_the_graph_after_its_pass(dumping):
    model = ir.from_proto(parse("g (float[2] x) => (float[2] y) { y = Relu(x) }"))
    runner = PassRunner(dumping=dumping)
    with runner.running("swap", model):
        model.graph[0].op_type = "Tanh"
    assert [(name, "Tanh" in text) for name, text in runner.dumps] == [("swap.txt", True)] * dumping
