"""The sizes that a job gives a dim share one compile, unless they need static code."""

import numpy as np
import onnx
import pytest

import farm
from farm.building.variants.families import families_of
from farm.manifest import Job
from farm_runtime.bundle.format import read_index
from tests.harness.building import OTHER_CPU, Lab, parse

RANDOM = np.random.default_rng(0)
POSITIONS = 40
WRONG_AT_23 = """
from farm_runtime.engines.iree_module import LoneShard
from workers.check.examination import Examination
run, verdict_at = LoneShard.run, Examination.verdict_at
def with_fault(self, sizes):
    LoneShard.run = lambda self, inputs, types: [y + (23 in y.shape) for y in run(self, inputs, types)]
    return verdict_at(self, sizes)
Examination.verdict_at = with_fault
"""
"""Only in the child process that checks dynamic code, so static code for 23 is right."""


def encoder():
    """Tokens and their positions, through a product."""
    model = parse("""g (int64[n] ids) => (float[n,64] y) <int64[1] zero = {0}> {
        e = Gather(table, ids)
        n = Shape(ids)
        p = Slice(positions, zero, n)
        x = Add(e, p)
        m = MatMul(x, w)
        y = Relu(m)
    }""")
    for name, rows in (("table", 100), ("positions", POSITIONS), ("w", 64)):
        weights = RANDOM.standard_normal((rows, 64), np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights, name))
    return model


def tokens(length):
    return {"ids": RANDOM.integers(0, 100, length)}


def floats(*shape):
    return {"x": RANDOM.standard_normal(shape, np.float32)}


def variants(built):
    assert built.report.ok, built.report.jobs[0].error
    return built.report.jobs[0].variants


def tasks(built):
    return [record.task for record in built.report.core_usage.records]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    lab = Lab(tmp_path_factory.mktemp("lengths"))
    return lab, lab.save(encoder())


@pytest.fixture(scope="module")
def first(home):
    return home[0].build(home[1], dims={"n": [1, 7, 32]})


@pytest.fixture
def again(home, first, tmp_path):
    """Builds the encoder with the cache that `first` left, into another folder."""
    (tmp_path / "cache").symlink_to(home[0].cache)
    return lambda prelude="", **arguments: Lab(tmp_path, prelude=prelude).build(home[1], **arguments)


@pytest.mark.parametrize(
    ("bindings", "pins", "expected"),
    [
        ([{"b": 1, "n": 2}, {"b": 1, "n": 3}], [{}, {}], [([0, 1], ("n",))]),
        ([{"b": 1, "n": 2}, {"n": 3, "b": 2}], [{}, {}], [([0, 1], ("b", "n"))]),
        ([{"n": 2}, {}, {"n": 3}], [{}] * 3, [([0, 2], ("n",)), ([1], ())]),
        ([{"n": 0}, {"n": 1}, {"n": 2}], [{}] * 3, [([0], ()), ([1, 2], ("n",))]),
        ([{"n": 1}, {"n": 2}], [{"p": 0.0}, {"p": -0.0}], [([0], ()), ([1], ())]),
    ],
)
def test_a_family_differs_only_in_sizes(bindings, pins, expected):
    job = Job("job", "model.onnx", tuple(bindings), {}, (), None, (), tuple(pins))
    assert [(list(family.members), family.varying) for family in families_of(job)] == expected


def test_lengths_share_one_compile_and_one_module(first):
    assert (first.report.compiles, first.report.links, tasks(first)) == (1, 1, ["compile", "check"])
    assert [(v.shared_dims, v.static_because, v.shards[0].check) for v in variants(first)] == [
        (("n",), None, "passed")
    ] * 3
    assert len(list(first.bundle.glob("*.vmfb"))) == 1
    first.assert_agrees(*map(tokens, (1, 7, 32)))


def test_each_variant_takes_only_its_own_size_and_guards_its_indices(first):
    programs = [variant.program for variant in read_index(first.bundle).variants]
    assert [(each.inputs[0].shape, each.outputs[0].shape) for each in programs] == [
        ((n,), (n, 64)) for n in (1, 7, 32)
    ]
    with pytest.raises(farm.InputError, match="n is 8"):
        first.run(**tokens(8))
    with pytest.raises(farm.InputError, match="the index 100"):
        first.run(ids=np.full(7, 100))


def test_a_further_size_is_only_checked_and_then_needs_no_worker(again):
    further = again(dims={"n": [7, 32, 19]})
    assert (further.report.compiles, further.report.links, tasks(further)) == (0, 0, ["check"])
    further.assert_agrees(tokens(19))
    assert tasks(again(dims={"n": [19, 1]})) == []


def test_a_cached_family_gives_the_same_bundle(first, again):
    built = again(dims={"n": [1, 7, 32]})
    assert (built.bundle / "bundle.json").read_bytes() == (first.bundle / "bundle.json").read_bytes()
    assert [each.memory for each in variants(built)] == [each.memory for each in variants(first)]


def test_a_plan_says_which_sizes_are_yet_to_be_checked(home, first):
    (job,) = farm.plan(
        home[1], dims={"n": [7, 11]}, options={"min_cluster_size": 1}, cache=home[0].cache
    ).jobs
    assert [(v.shards[0].origin, v.shards[0].check) for v in job.variants] == [
        ("cached", "passed"),
        ("cached", "unchecked"),
    ]


def test_the_figures_are_those_of_each_size(first, again):
    static = variants(again(dims={"n": [7, 32]}, share_lengths=False))
    assert [(each.shared_dims, each.static_because) for each in static] == [((), "share_lengths is off")] * 2
    for shared, own in zip(variants(first)[1:], static, strict=True):
        assert shared.memory.estimated_peak_bytes == own.memory.estimated_peak_bytes
        assert shared.shards[0].arena_bytes == own.shards[0].arena_bytes
        assert shared.memory.allocated_bytes >= shared.dims["n"] * 64 * 4
        assert shared.memory.live_at_peak and all(kernel.workgroups for kernel in shared.shards[0].kernels)
    limit = variants(first)[1].memory.allocated_bytes
    assert "variant host n=32 needs" in again(dims={"n": [7, 32]}, memory_limit=limit).report.jobs[0].error


def test_the_figures_need_no_check(first, again):
    unchecked = variants(again(dims={"n": [7, 32]}, check=False))
    assert [each.memory for each in unchecked] == [each.memory for each in variants(first)[1:]]
    assert {each.shards[0].check for each in unchecked} == {"unchecked"}


def test_a_size_at_which_the_code_is_wrong_does_not_get_it(again):
    built = again(WRONG_AT_23, dims={"n": [7, 23]})
    right, wrong = variants(built)
    assert right.shared_dims == ("n",) and wrong.shared_dims == ()
    assert "did not pass its check at these sizes" in wrong.static_because
    assert any("Those sizes get static code" in warning for warning in built.warnings)


def test_a_size_that_the_model_cannot_take_is_an_error(again):
    with pytest.raises(farm.UsageError, match=f"with n={POSITIONS + 1}"):
        again(dims={"n": [7, POSITIONS + 1]})


def test_a_misspelt_dim_is_an_error_before_any_compile(lab):
    with pytest.raises(farm.UsageError, match='no dim "lenght"; did you mean "length"'):
        lab.build("g (float[length] x) => (float[length] y) { y = Neg(x) }", dims={"lenght": [2, 3]})
    assert not list(lab.cache.glob("entries/*/*"))


def test_a_dim_that_only_an_output_has_is_an_error(lab):
    with pytest.raises(farm.UsageError, match='no dim "m"'):
        farm.plan(
            lab.save("g (float[n] x) => (float[m] y) { y = Neg(x) }"), dims={"m": [2, 3]}, cache=lab.cache
        )


def test_a_dim_that_is_named_as_a_formula_gets_its_size(lab):
    model = lab.save('g (float[n] x, float["n + 1"] z) => (float[m] y) { y = Concat<axis = 0>(x, z) }')
    (job,) = farm.plan(model, dims={"n": [2, 3]}, cache=lab.cache).jobs
    assert [(each.shared_dims, dict(each.memory.live_at_peak[0])) for each in job.variants] == [
        (("n",), {"name": "y", "bytes": 4 * size}) for size in (5, 7)
    ]


def test_code_for_another_cpu_is_checked_through_the_host(again):
    built = again(dims={"n": [7, 32]}, targets=["cortex-a76" if OTHER_CPU == "aarch64" else "x86-64-v3"])
    assert tasks(built).count("compile") == 1
    for each in variants(built):
        assert (each.shared_dims, each.shards[0].check) == (("n",), "passed_on_host")
        assert each.memory.allocated_bytes


def test_a_dim_that_stays_dynamic_keeps_its_guards(lab):
    built = lab.build(
        "g (float[b,n] x, float[c,n] z) => (float[b,n] y) { y = Add(x, z) }", dims={"n": [2, 3]}, verify=True
    )
    assert [(each.shared_dims, each.memory.estimated_peak_bytes) for each in variants(built)] == [
        (("n",), None)
    ] * 2
    built.assert_agrees({**floats(4, 3), "z": floats(1, 3)["x"]})
    with pytest.raises(farm.InputError, match="cannot take"):
        built.run(**floats(4, 3), z=floats(2, 3)["x"])


def test_a_size_that_broadcasts_gets_static_code(lab):
    built = lab.build("g (float[4] x, float[n] z) => (float[4] y) { y = Add(x, z) }", dims={"n": [1, 4]})
    assert [each.shared_dims for each in variants(built)] == [(), ("n",)]
    built.assert_agrees(*({**floats(4), "z": floats(n)["x"]} for n in (1, 4)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("graph", "cause"),
    [
        ("y = Conv(x, w)", "none of the farm's kernels fits the convolutions"),
        ("y = MaxPool<kernel_shape = [3], strides = [2]>(x)", "only a run could tell what it allocates"),
    ],
)
def test_a_shard_whose_dynamic_code_is_poor_gets_static_code(lab, graph, cause):
    built = lab.build(
        f"g (float[1,2,n] x, float[2,2,3] w) => (float[1,2,m] y) {{ {graph} }}",
        dims={"n": [8, 9]},
        verify=True,
    )
    assert all(cause in each.static_because and each.memory.allocated_bytes for each in variants(built))


@pytest.mark.parametrize(
    ("graph", "arguments", "cause"),
    [
        ("y = Neg(x)", {"targets": ["cuda-sm_80"]}, "the target has none of the farm's kernels"),
        ("y = Neg(x)", {"options": {"data_tiling": False}}, "data_tiling off"),
        ("y = Neg(x)", {"options": {"tuning": "tune"}}, "tuning"),
        (
            "s = Shape(x)  c = ConstantOfShape(s)  y = Concat<axis = 0>(x, c)",
            {"options": {"opt_out": ["ConstantOfShape"]}},
            "would fall back",
        ),
        (
            "s = Size(x)  f = Cast<to = 1>(s)  r = Sqrt(f)  i = Cast<to = 7>(r)  k = Reshape(i, one)  y = Tile(x, k)",
            {},
            "cannot be told before a run",
        ),
        ("y = Neg(x)  z = Abs(x)", {}, None),
        ("z = Abs(x)  y = Neg(z)", {"options": {"opt_out": ["Abs"]}}, None),
    ],
)
def test_the_rule_needs_no_compile(lab, graph, arguments, cause):
    model = lab.save(f"g (float[n] x) => (float[m] y) <int64[1] one = {{1}}> {{ {graph} }}")
    options = {"min_cluster_size": 1, **arguments.get("options", {})}
    (job,) = farm.plan(model, dims={"n": [4, 9]}, cache=lab.cache, **{**arguments, "options": options}).jobs
    for variant in job.variants:
        assert cause in variant.static_because if cause else variant.shared_dims == ("n",)


@pytest.mark.parametrize(("dims", "shared"), [({"b": [1, 2], "h": 8}, ("b",)), ({"b": 1, "h": [8, 9]}, ())])
def test_images_share_code_over_batches_but_not_over_heights(lab, dims, shared):
    model = lab.save("g (float[b,2,h,8] x, float[2,2,3,3] w) => (float[b,2,?,6] y) { y = Conv(x, w) }")
    (job,) = farm.plan(model, dims=dims, cache=lab.cache, options={"min_cluster_size": 1}).jobs
    assert [variant.shared_dims for variant in job.variants] == [shared] * 2
