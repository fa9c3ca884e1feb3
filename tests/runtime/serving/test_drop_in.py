"""Code that was written for onnxruntime, given a bundle."""

import numpy as np
import onnx
import pytest

import farm
import farm_runtime
from farm_runtime.engines.reference import onnxruntime
from farm_runtime.serving.lane import Lane
from tests.harness.building import parse
from tests.releases.stored import RELEASED

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
META = ("producer_name", "graph_name", "domain", "description", "version", "custom_metadata_map")
X, AT = np.arange(3, dtype=np.float32), np.array([[0]])


@pytest.fixture(scope="module")
def counter(shop):
    """It feeds its state back, as a decoder does. Its scatter must not write into the state that it is given."""
    model = parse("""steps (float[rows,width] state, float[width] x, int64[1,1] at)
        => (float[rows,width] next, float[rows,width] same, float[width] y) <int64[1] first = {0}> {
        row = Unsqueeze(x, first)
        placed = ScatterND(state, at, row)
        next = Add(placed, state)
        same = Identity(state)
        y = Neg(x)
    }""")
    model.producer_name, model.doc_string, model.model_version = "tests", "Counts.", 7
    onnx.helper.set_model_props(model, {"labels": "cat, dög"})
    onnx.save(model, shop.folder / "counter.onnx")
    return shop.build(
        shop.folder / "counter.onnx", variants=[{"rows": 2, "width": 2}, {"rows": 3, "width": 3}]
    )


@pytest.fixture
def both(counter):
    return [
        farm.InferenceSession(counter.bundle),
        onnxruntime.InferenceSession(counter.model, providers=[CPU]),
    ]


@pytest.fixture
def feeds():
    return {"state": np.ones((3, 3), np.float32), "x": X, "at": AT}


def options(entry=None, **fields):
    made = onnxruntime.SessionOptions()
    for name, value in fields.items():
        setattr(made, name, value)
    if entry:
        made.add_session_config_entry(*entry)
    return made


def test_both_packages_have_the_same_names():
    assert (farm.load, farm.InferenceSession) == (farm_runtime.load, farm_runtime.InferenceSession)
    assert farm.__version__ == farm_runtime.__version__


def test_the_getters_say_what_onnxruntime_says(both):
    ours, theirs = (
        (
            [(each.name, each.type, each.shape) for each in (*it.get_inputs(), *it.get_outputs())],
            it.get_overridable_initializers(),
            [getattr(it.get_modelmeta(), name) for name in META],
            (it.get_providers(), it.get_provider_options(), it.get_session_options().intra_op_num_threads),
        )
        for it in both
    )
    assert ours == theirs


def test_an_older_bundle_has_dim_names_but_no_metadata():
    session = farm.InferenceSession(RELEASED / "build/lookup")
    assert session.get_inputs()[0].shape == ["batch", "length"]
    with pytest.raises(farm.UsageError, match="get_modelmeta"):
        session.get_modelmeta()


def test_options_that_leave_the_results_alone_are_taken(counter, feeds):
    given = options(
        ("session.intra_op.allow_spinning", "0"),
        intra_op_num_threads=1,
        inter_op_num_threads=1,
        graph_optimization_level=onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL,
    )
    providers = [(CUDA, {"gpu_mem_limit": 1}), (CPU, {"arena_extend_strategy": "kSameAsRequested"})]
    with pytest.warns(UserWarning, match=f"passing over {CUDA}"):
        session = farm.InferenceSession(str(counter.bundle), sess_options=given, providers=providers)
    assert (session.get_providers(), session.get_session_options()) == ([CPU], given)
    assert session.run(["y"], feeds)[0].tolist() == [0, -1, -2]
    assert not session._resources.module(session._variants[1]).device.wants_patience, "it has no pool"


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ({"sess_options": options(enable_profiling=True)}, "enable_profiling"),
        ({"sess_options": options(optimized_model_filepath="x.onnx")}, "optimized_model_filepath"),
        (
            {"sess_options": options(("session.intra_op_thread_affinities", "1"))},
            "intra_op_thread_affinities",
        ),
        ({"sess_options": [CPU]}, "sess_options"),
        ({"providers": [CUDA]}, CUDA),
        ({"providers": ["TensorrtExecutionProvider"]}, "TensorrtExecutionProvider"),
        ({"providers": CPU}, "in a list"),
        ({"providers": [CPU], "provider_options": [{"device_id": 1}]}, "device_id=1"),
        ({"read_config_from_model": 1}, "read_config_from_model"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(counter, arguments, named):
    with pytest.raises(farm.UsageError, match=named):
        farm.InferenceSession(counter.bundle, **arguments)


@pytest.fixture(scope="module")
def weighted(shop):
    """It keeps weights in each way that onnxruntime can replace, and a dim's name is no identifier."""
    model = parse("""g (float[n,2] x, bool c) => (float[n,2] y, z) <float[2] w = {1, 2}, float k = {3}> {
        held = Constant<value = float[2] {4, 5}>()
        a = Mul(x, w)  b = Add(a, k)  y = Add(b, held)
        z = If(c) <
            then_branch = t () => (float[n,2] r) <float[2] inner = {6, 7}> { r = Add(x, inner) },
            else_branch = e () => (float[n,2] s) { s = Neg(x) }
        >
    }""")
    for port in (model.graph.input[0], model.graph.output[0]):
        port.type.tensor_type.shape.dim[0].dim_param = "batch-size"
    for branch in model.graph.node[-1].attribute:
        branch.g.output[0].type.tensor_type.ClearField("shape")
    onnx.save(model, shop.folder / "weighted.onnx")
    return shop.build(shop.folder / "weighted.onnx")


NINES = onnxruntime.OrtValue.ortvalue_from_numpy(np.full(2, 9, np.float32))
WEIGHTED = {"x": np.ones((1, 2), np.float32), "c": np.array(True)}


@pytest.mark.parametrize("name", ["w", "k", "held", "inner"])
def test_a_replaced_weight_is_refused(weighted, name):
    given = options(graph_optimization_level=onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL)
    given.add_initializer(name, NINES)
    theirs = onnxruntime.InferenceSession(weighted.model, given).run(None, WEIGHTED)
    assert not np.array_equal(theirs, weighted.run(**WEIGHTED))
    with pytest.raises(farm.UsageError, match=f'add_initializer, here of "{name}"'):
        farm.InferenceSession(weighted.bundle, given)


def test_a_weight_that_the_model_lacks_is_ignored_as_onnxruntime_ignores_it(weighted):
    given = options()
    given.add_initializer("of another model", NINES)
    ours, theirs = (
        farm.InferenceSession(weighted.bundle, given),
        onnxruntime.InferenceSession(weighted.model, given),
    )
    np.testing.assert_array_equal(ours.run(None, WEIGHTED), theirs.run(None, WEIGHTED))


@pytest.mark.parametrize(
    ("method", "arguments"),
    [
        ("add_external_initializers", (["w"], [NINES])),
        ("add_external_initializers_from_files_in_memory", (["w.data"], [b"12345678"], [8])),
    ],
)
def test_weights_from_outside_are_refused(weighted, method, arguments):
    given = options()
    getattr(given, method)(*arguments)
    with pytest.raises(farm.UsageError, match=f"{method}:"):
        farm.InferenceSession(weighted.bundle, given)


def test_an_adapter_is_refused_once_it_is_active(weighted, tmp_path):
    saved, adapter = onnxruntime.AdapterFormat(), onnxruntime.LoraAdapter()
    saved.set_parameters({"w": NINES})
    saved.export_adapter(str(tmp_path / "nines"))
    adapter.Load(str(tmp_path / "nines"))
    session, given = farm.load(weighted.bundle), onnxruntime.RunOptions()
    binding = session.io_binding()
    binding.bind_output("y")
    assert len(session.run(None, WEIGHTED, given)) == 2
    given.add_active_adapter(adapter)
    for call, arguments in ((session.run, (None, WEIGHTED)), (session.run_with_iobinding, (binding,))):
        with pytest.raises(farm.UsageError, match="add_active_adapter"):
            call(*arguments, given)


def test_dims_keep_the_model_s_spelling_whether_declared_or_inferred(weighted):
    session = farm.InferenceSession(path_or_bytes=weighted.bundle)
    assert [each.shape for each in session.get_outputs()] == [["batch-size", 2]] * 2


def test_an_output_s_dim_has_its_declared_name_and_not_a_formula(shop):
    built = shop.build("g (float[n] x) => (float[twice] y) { y = Concat<axis = 0>(x, x) }")
    sessions = farm.InferenceSession(bundle=built.bundle), onnxruntime.InferenceSession(built.model)
    assert [each.get_outputs()[0].shape for each in sessions] == [["twice"]] * 2


def test_a_model_in_place_of_a_bundle_is_refused(counter):
    for model in (counter.model, counter.model.read_bytes()):
        with pytest.raises(farm.UsageError, match="farm build"):
            farm.InferenceSession(model)


def test_each_of_onnxruntime_s_methods_is_there_or_refused_by_name(both):
    ours, theirs = both
    for name in (name for name in dir(theirs) if not name.startswith("_") and not hasattr(ours, name)):
        with pytest.raises(farm.UsageError, match=name):
            getattr(ours, name)


def test_onnxruntime_s_own_binding_can_be_made_and_is_refused(both):
    with pytest.raises(farm.UsageError, match=r"from the session's io_binding\(\)"):
        both[0].run_with_iobinding(onnxruntime.IOBinding(both[0]))


def test_terminate_ends_a_call(both, feeds):
    session, ending = both[0], onnxruntime.RunOptions()
    ending.terminate = True
    with pytest.raises(farm.FarmError, match="terminate"):
        session.run(None, feeds, ending)
    ending.terminate = False
    assert len(session.run(None, feeds, ending)) == 3


def test_terminate_is_seen_between_steps(monkeypatch):
    session, ending, ran = farm.load(RELEASED / "build/mixed"), onnxruntime.RunOptions(), []
    run = onnxruntime.InferenceSession.run

    def running(*given):
        ran.append(True)
        ending.terminate = True
        return run(*given)

    monkeypatch.setattr(onnxruntime.InferenceSession, "run", running)
    with pytest.raises(farm.FarmError, match="terminate"):
        session.run(None, {"x": np.ones((5, 8), np.float32)}, ending)
    assert ran == [True]


def feed_back(session, state):
    binding, states = session.io_binding(), []
    binding.bind_cpu_input("x", X)
    binding.bind_ortvalue_input("at", onnxruntime.OrtValue.ortvalue_from_numpy(AT))
    binding.bind_cpu_input("state", state)
    for _ in range(3):
        binding.clear_binding_outputs()
        binding.bind_output("same")
        binding.bind_output("next", "cpu")
        session.run_with_iobinding(binding)
        states += binding.get_outputs()
        binding.bind_ortvalue_input("state", states[-1])
    described = (states[0].shape(), states[0].data_type(), states[0].device_name(), states[0].element_type())
    return [each.numpy().tolist() for each in states], described, binding.copy_outputs_to_cpu()[1].tolist()


def test_results_are_fed_back_without_a_copy_and_stay_as_they_were(both, feeds, monkeypatch):
    copied, stage = [], Lane.stage
    monkeypatch.setattr(Lane, "stage", lambda *given: copied.append(given[2]) or stage(*given))
    assert feed_back(both[0], feeds["state"]) == feed_back(both[1], feeds["state"])
    assert (copied.count("state"), copied.count("x")) == (1, 3)


def test_a_result_that_is_its_input_is_a_copy(both, feeds):
    (state,) = both[0].run_with_ort_values(["next"], feeds)
    before = state.numpy().tolist()
    (same,) = both[0].run_with_ort_values(["same"], feeds | {"state": state})
    same.update_inplace(np.zeros((3, 3), np.float32))
    assert (state.numpy().tolist(), np.from_dlpack(same).max()) == (before, 0)


def test_memory_that_is_bound_by_pointer_is_read_and_written_on_each_call(both, feeds):
    for session in both:
        binding, x, y = session.io_binding(), X.copy(), np.zeros(3, np.float32)
        for name in ("state", "at"):
            binding.bind_cpu_input(name, feeds[name])
        binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
        binding.bind_output("y", "cpu", 0, onnx.TensorProto.FLOAT, y.shape, y.ctypes.data)
        for scale in (1, 2):
            x[:] = X * scale
            session.run_with_iobinding(binding)
            assert y.tolist() == [0, -scale, -2 * scale]


def test_bound_inputs_are_checked_as_any_others(both, feeds):
    binding = both[0].io_binding()
    for name, array in (feeds | {"at": np.array([[3]])}).items():
        binding.bind_cpu_input(name, array)
    with pytest.raises(farm.UsageError, match="no output is bound"):
        both[0].run_with_iobinding(binding)
    binding.bind_ortvalue_output("y", onnxruntime.OrtValue.ortvalue_from_numpy(np.zeros(4, np.float32)))
    with pytest.raises(farm.InputError, match="out of range"):
        both[0].run_with_iobinding(binding)
    binding.bind_cpu_input("at", AT)
    with pytest.raises(farm.InputError, match=r'output "y": the memory holds float32 \[4\]'):
        both[0].run_with_iobinding(binding)
    binding.bind_output("y", "cuda")
    with pytest.raises(farm.UsageError, match='cannot be left on "cuda"'):
        both[0].run_with_iobinding(binding)
    with pytest.raises(farm.UsageError, match='memory of "cuda"'):
        binding.bind_input("x", "cuda", 0, np.float32, [3], 4096)
    with pytest.raises(farm.InputError, match='no input "X"; did you mean "x"'):
        binding.bind_cpu_input("X", X)
