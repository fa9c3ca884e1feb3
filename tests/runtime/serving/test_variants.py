"""Which variant runs a call, and when it is loaded."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import farm
from farm_runtime.bundle.format import sealed
from farm_runtime.engines import machine
from farm_runtime.serving import resources

NEGATE = "g (float[a,b] x) => (float[a,b] y) { y = Neg(x) }"
FOREIGN = "aarch64" if machine.host_architecture() == "x86_64" else "x86-64"


@pytest.fixture
def loads(monkeypatch):
    """The modules that reach IREE's runtime."""
    seen, real = [], resources.LoadedModule
    monkeypatch.setattr(resources, "LoadedModule", lambda *given: seen.append(given[1]) or real(*given))
    return seen


@pytest.fixture(scope="module")
def two_machines(shop):
    return shop.build(
        NEGATE,
        variants=[{"a": 1, "b": 2}, {"a": 3, "b": 4}],
        targets=[FOREIGN, "host"],
        options={"share_lengths": False},
    )


def module_of(built, target="host", **dims):
    variants = json.loads((built.bundle / "bundle.json").read_text())["variants"]
    (digest,) = (v["module"] for v in variants if v["dims"] == dims and v["target"]["name"] == target)
    return (built.bundle / f"{digest[:16]}.vmfb").read_bytes()


def edited(built, folder, edit):
    shutil.copytree(built.bundle, folder / "bundle")
    index = json.loads((folder / "bundle/bundle.json").read_text())
    for variant in index["variants"]:
        edit(variant)
    (folder / "bundle/bundle.json").write_text(json.dumps(sealed(index)))
    return folder / "bundle"


def test_every_variant_is_right(embedder):
    embedder.assert_agrees(*({"ids": np.arange(n) * 7} for n in (2, 4, 5, 1, 0)))


def test_a_static_variant_comes_first_and_each_is_loaded_once_when_needed(embedder, loads):
    session = farm.load(embedder.bundle)
    assert loads == []
    for length in (4, 4, 3, 7, 4):
        session.run(None, {"ids": np.arange(length)})
    assert loads == [module_of(embedder, n=4), module_of(embedder)]


def test_a_variant_for_another_machine_is_passed_over(two_machines, loads):
    assert two_machines.run(x=np.ones((1, 2), np.float32))[0].tolist() == [[-1, -1]]
    assert loads == [module_of(two_machines, a=1, b=2)]


def test_when_none_fits_the_error_names_the_nearest_variant_and_the_dim(two_machines):
    with pytest.raises(farm.InputError) as raised:
        two_machines.run(x=np.ones((2, 4), np.float32))
    assert str(raised.value) == (
        'no variant fits "x" [2, 4]. The nearest of 4 is host a=3 b=4, which takes "x" tensor(float) [3, 4]: a is 2'
    )


def test_a_variant_that_fits_but_cannot_run_here_is_named(two_machines, tmp_path):
    def edit(variant):
        variant["target"]["features"] += ["avx-8192"] * (variant["dims"]["a"] == 3)

    with pytest.raises(farm.InputError, match=r"no variant fits on this machine: .* a=3 b=4 would, but"):
        farm.load(edited(two_machines, tmp_path, edit)).run(None, {"x": np.ones((3, 4), np.float32)})


def test_variants_can_be_loaded_ahead(embedder, two_machines, loads):
    session = farm.load(embedder.bundle)
    session.preload()
    assert loads == [module_of(embedder, n=2), module_of(embedder, n=4), module_of(embedder)]
    for length in (2, 3, 4):
        session.run(None, {"ids": np.arange(length)})
    farm.load(two_machines.bundle).preload()
    assert loads[3:] == [module_of(two_machines, a=1, b=2), module_of(two_machines, a=3, b=4)]


def test_a_target_can_be_asked_for(two_machines):
    with pytest.raises(farm.FarmError, match=f"{FOREIGN} a=1 b=2: it is compiled for"):
        farm.load(two_machines.bundle, target=FOREIGN)
    with pytest.raises(farm.UsageError, match='no variant for target "hots"; did you mean "host"'):
        farm.load(two_machines.bundle, target="hots")


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda variant: variant["target"]["features"].append("avx-8192"), "this CPU lacks avx-8192"),
        (lambda variant: variant.update(runtime="99.1.0"), "needs IREE's runtime 99.1.0, and this is"),
        (lambda variant: variant["target"].update(driver="abacus"), "this machine has no abacus device"),
    ],
)
def test_what_the_machine_lacks_is_refused_before_code_is_loaded(embedder, tmp_path, loads, edit, message):
    with pytest.raises(farm.FarmError, match=message):
        farm.load(edited(embedder, tmp_path, edit))
    assert loads == []


def test_an_input_with_unnamed_dims_can_be_reshaped(shop):
    built = shop.build(
        "g (float[?,?] x) => (float[?,?] y) { y = Neg(x) }", shapes={"x": ["rows", 2]}, dims={"rows": 1}
    )
    built.assert_agrees({"x": np.ones((1, 2), np.float32)})
    assert farm.load(built.bundle).get_inputs()[0].shape == [1, 2]
    assert farm.verify(built.bundle).ok


def test_a_session_describes_what_its_variants_share(embedder):
    session = farm.load(embedder.bundle)
    described = [
        (each.name, each.type, each.shape) for each in (*session.get_inputs(), *session.get_outputs())
    ]
    assert described == [("ids", "tensor(int64)", ["n"]), ("y", "tensor(float)", ["n", 256])]


@pytest.mark.parametrize("has_default", [False, True])
def test_large_results_belong_to_the_caller_though_they_are_not_copied(shop, has_default):
    text = """g (float[65536] x, float[65536] d)
        => (float[65536] y, float[256,256] square, float[65536] w, float[65536] n, float[256,256] given)
        <int64[2] sides = {256, 256}> {
        y = Add(x, w)
        square = Reshape(y, sides)
        n = Neg(w)
        given = Reshape(d, sides)
    }"""
    ones = np.ones(65536, np.float32)
    built = shop.build(shop.save(text, {"w": ones * 2} | ({"d": ones} if has_default else {})))
    session, feeds = farm.load(built.bundle), {"x": ones} | ({} if has_default else {"d": ones})
    first = session.run(None, feeds)
    for number, result in enumerate(first):
        result[:] = 10 + number
    second = session.run(None, feeds)
    del session
    farm.load(built.bundle).run(None, feeds | {"x": -ones})
    assert [np.unique(result).tolist() for result in first] == [[10], [11], [12], [13], [14]]
    assert [np.unique(result).tolist() for result in second] == [[3], [3], [2], [-2], [1]]
    assert ones.max() == 1


def test_small_results_belong_to_the_caller_and_defaults_come_back(shop):
    built = shop.build(
        "g (float[2] x, float[2] w) => (float[2] y, float[2] x) <float[2] w = {10, 20}> { y = Add(x, w) }"
    )
    session, x = farm.load(built.bundle), np.array([1, 2], np.float32)
    feeds = [{"x": x}, {"x": x * 2, "w": x}, {"x": x * 3}]
    calls = [session.run(None, each) for each in feeds for _ in range(2)]
    expected = [[[11, 22], [1, 2]], [[3, 6], [2, 4]], [[13, 26], [3, 6]]]
    assert np.array(calls[::2]).tolist() == np.array(calls[1::2]).tolist() == expected


def test_a_large_result_that_lies_in_an_input_outlives_the_next_call_of_that_size(shop):
    built = shop.build(
        "g (float[n] x) => (float[1,n] y, float[n] z) <int64[1] a = {0}> { y = Unsqueeze(x, a) z = Neg(x) }"
    )
    session = farm.load(built.bundle)
    calls = [session.run(None, {"x": np.full(100_000, n, np.float32)}) for n in range(4)]
    assert [[np.unique(each).tolist() for each in call] for call in calls] == [[[n], [-n]] for n in range(4)]


def test_inputs_that_grow_and_shrink_past_the_shortcut_s_size(shop):
    lengths = (600_000, 3, 600_001, 300, *range(500_000, 500_006), 3)
    feeds = ({"x": np.arange(n, dtype=np.float32)[None]} for n in lengths)
    shop.build(NEGATE).assert_agrees(*feeds)


def test_threads_share_a_session(embedder):
    session = farm.load(embedder.bundle)
    feeds = [{"ids": np.arange(1 + n % 5) + n} for n in range(60)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda each: session.run(None, each)[0], feeds))
    for each, result in zip(feeds, results, strict=True):
        np.testing.assert_array_equal(result, session.run(None, each)[0])
