"""A job with `padding` gives the model's results at real tokens and zeros elsewhere, and skips what it can."""

import threading

import numpy as np
import onnx
import pytest

import farm
import farm_runtime
from farm_runtime.engines.reference import Reference
from farm_runtime.errors import InputError, UsageError
from farm_runtime.serving import groups
from farm_runtime.serving.executor import Executor
from tests.harness.building import OTHER_CPU, Built, Lab, parse
from tests.harness.local_workers import local_workers
from tests.harness.stock import run_on_stock

WIDTH = 8
ENCODER = """g (int64[b, s] ids, {mask_type}[b, s] mask)
    => (float[b, s, 8] hidden, float[b, 8] pooled, float[b, s, s] heed)
{{  x = Gather(table, ids)
    real = Cast<to = 1>(mask)  row = Unsqueeze(real, one)  column = Unsqueeze(real, two)
    turned = Transpose<perm = [0, 2, 1]>(x)  scores = MatMul(x, turned)
    barred = Sub(row, unit)  penalty = Mul(barred, {penalty})  masked = Add(scores, penalty)
    heed = Softmax(masked)  hidden = MatMul(heed, x)
    kept = Mul(hidden, column)  {pooling} }}"""
PARTS = {"mask_type": "int64", "penalty": "large", "pooling": "pooled = ReduceSum<keepdims = 0>(kept, one)"}
LENGTHS = [40, 3, 38, 4, 1, 39]
UNCOMPILED = {"opt_out": ["*"]}
FIRST_NODE = {"fuel": 1, "min_cluster_size": 1, "check": False}


def encoder(**changes):
    model = parse(ENCODER.format(**PARTS | changes))
    weights = {
        "table": np.random.default_rng(0).standard_normal((50, WIDTH), np.float32) / 2,
        **{"zero": np.int64([0]), "one": np.int64([1]), "two": np.int64([2])},
        **{"unit": np.float32(1), "large": np.float32(1e4), "slight": np.float32(7)},
    }
    model.graph.initializer.extend(onnx.numpy_helper.from_array(each, name) for name, each in weights.items())
    return model


def batch(lengths=LENGTHS, length=48, mask_type=np.int64):
    ids = np.random.default_rng(1).integers(0, 50, (len(lengths), length))
    return {"ids": ids, "mask": (np.arange(length) < np.array(lengths)[:, None]).astype(mask_type)}


def build(lab, model, **arguments):
    path, events = lab.save(model), []
    with local_workers(2):
        report = farm.build(
            path, padding="mask", output=lab.output, cache=lab.cache, listener=events.append, **arguments
        )
    return Built(path, lab.output / "model", report, events)


def assert_right(built, feeds, results):
    hidden, pooled, heed = Reference(str(built.model)).run(feeds)
    real = feeds["mask"] != 0
    expected = hidden * real[:, :, None], pooled, heed * real[:, :, None] * real[:, None, :]
    for ours, theirs in zip(results, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-4, strict=True)
    assert not results[0][~real].any() and not results[2][~real].any()


@pytest.fixture
def calls(monkeypatch):
    """The mask's shape in each call that reaches the code."""
    seen, run = [], Executor._run_plain

    def noting(executor, feeds, *arguments, **options):
        seen.append(feeds["mask"].shape)
        return run(executor, feeds, *arguments, **options)

    monkeypatch.setattr(Executor, "_run_plain", noting)
    return seen


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    lab = Lab(tmp_path_factory.mktemp("padding"))
    built = build(lab, encoder(), dims={"b": 6, "s": 48}, inputs=batch(), options={"min_cluster_size": 1})
    assert built.variant.fallback_nodes == 0 and not built.warnings
    return built


def test_rows_run_in_groups_of_like_length_even_where_the_job_fixes_the_sizes(compiled, calls):
    assert_right(compiled, batch(), farm.load(compiled.bundle, threads=1).run(None, batch()))
    assert sorted(calls) == [(3, 4), (3, 40)]
    with pytest.raises(InputError, match=r"got shape \[6, 47\]"):
        compiled.run(**batch(length=47))


def test_errors_leave_padded_positions_out(compiled):
    assert compiled.variant.verified.ok
    assert farm.verify(compiled.bundle, inputs=batch(), max_relative_error=1e-5, min_row_cosine=0.99999).ok


@pytest.mark.parametrize("row", [[0] * 8 + [1] * 40, [1, 0, 1] + [0] * 45, [0] * 48], ids=str)
def test_any_other_mask_gets_the_plain_call(compiled, calls, row):
    feeds = batch()
    feeds["mask"][1] = row
    assert_right(compiled, feeds, compiled.run(**feeds))
    assert calls == [(6, 48)]


def test_a_bad_token_is_still_refused(compiled):
    feeds = batch()
    feeds["ids"][1, 0] = 50
    with pytest.raises(InputError, match="50"):
        compiled.run(**feeds)


def test_bound_memory_and_chosen_outputs(compiled):
    session, feeds = farm_runtime.InferenceSession(compiled.bundle), batch()
    binding, hidden = session.io_binding(), np.ones((6, 48, WIDTH), np.float32)
    for name, array in feeds.items():
        binding.bind_cpu_input(name, array)
    binding.bind_output("hidden", "cpu", 0, np.float32, hidden.shape, hidden.ctypes.data)
    session.run_with_iobinding(binding)
    heed, pooled = session.run(["heed", "pooled"], feeds)
    assert_right(compiled, feeds, [hidden, pooled, heed])


@pytest.mark.parametrize(("threads", "gain"), [(2, 9), (4, 0)], ids=["on a thread each", "on the pool"])
def test_groups_that_run_at_once_give_the_same(compiled, monkeypatch, threads, gain):
    monkeypatch.setattr(Executor, "_threads_for_groups", lambda _: threads)
    monkeypatch.setattr(groups, "_GAIN_OF_ONE_THREAD", gain)
    assert_right(compiled, batch(), compiled.run(**batch()))


def test_an_error_on_another_thread_reaches_the_caller(compiled, monkeypatch):
    def fail(*_):
        if threading.current_thread() is not caller:
            has_failed.set()
            raise MemoryError
        assert has_failed.wait(60)

    caller, has_failed = threading.current_thread(), threading.Event()
    monkeypatch.setattr(Executor, "_threads_for_groups", lambda _: 4)
    monkeypatch.setattr(Executor, "_run_group", fail)
    with pytest.raises(MemoryError):
        compiled.run(**batch())


def test_an_export_keeps_the_zeros(compiled, tmp_path):
    farm.export(compiled.bundle, tmp_path)
    assert_right(compiled, batch(), run_on_stock(tmp_path, batch().values(), 3))


@pytest.mark.parametrize(("name", "mask_type"), [("bool", bool), ("float", np.float32), ("int32", np.int32)])
def test_masks_of_any_type_on_onnxruntime(lab, calls, name, mask_type):
    built, feeds = build(lab, encoder(mask_type=name), options=UNCOMPILED), batch(mask_type=mask_type)
    calls.clear()
    assert_right(built, feeds, built.run(**feeds))
    assert sorted(calls) == [(3, 4), (3, 40)]


def test_code_for_one_length_gives_the_zeros_and_a_warning_though_the_length_is_the_width(lab):
    built = build(lab, encoder(), dims={"s": WIDTH}, options=UNCOMPILED | {"share_lengths": False})
    assert_right(built, batch([8, 2], WIDTH), built.run(**batch([8, 2], WIDTH)))
    assert any("padding saves no time" in each and "share_lengths" in each for each in built.warnings)


def test_code_for_one_number_of_rows_is_still_cut_to_the_longest(lab, calls):
    built = build(lab, encoder(), dims={"b": 6}, options=UNCOMPILED | {"share_lengths": False})
    calls.clear()
    assert_right(built, batch(), built.run(**batch()))
    assert calls == [(6, 40)]


HEEDING = {
    "a mask that leaks": ({"penalty": "slight"}, 'other tokens in the padding change output "hidden"'),
    "a mean over the padded length": (
        {"pooling": "pooled = ReduceMean<keepdims = 0>(kept, one)"},
        'each row alone, with no padding, changes output "pooled"',
    ),
    "rows that mix": (
        {"pooling": "p = ReduceSum<keepdims = 0>(kept, one)  m = ReduceMean(p, zero)  pooled = Sub(p, m)"},
        'each row alone, with no padding, changes output "pooled"',
    ),
}


@pytest.mark.parametrize(("changes", "message"), HEEDING.values(), ids=HEEDING)
def test_a_model_that_does_not_ignore_padding_fails_its_job(lab, changes, message):
    built = build(lab, encoder(**changes), options=UNCOMPILED)
    assert message in built.report.jobs[0].error and not built.bundle.exists()


def test_the_model_is_tested_where_the_target_cannot_run(lab):
    built = build(lab, encoder(penalty="slight"), targets=OTHER_CPU, options=FIRST_NODE)
    assert "does not ignore" in built.report.jobs[0].error


def test_a_manifest_names_the_mask_and_the_flag_overrides_it(lab):
    lab.save(encoder())
    (manifest := lab.folder / "jobs.yaml").write_text("jobs: [{model: model.onnx, padding: msk}]")
    with pytest.raises(UsageError, match=r'jobs.yaml:1: .* no such input; did you mean "mask"'):
        farm.plan(manifest, cache=lab.cache)
    assert all(farm.plan(manifest, padding=each, cache=lab.cache).ok for each in ("mask", "None"))
