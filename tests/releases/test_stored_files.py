"""All that earlier releases stored opens whole, and all that they promised is still there."""

import json
import re

import numpy as np
import pytest

import farm
from farm.cache import Cache, Key
from farm.cache.entry_format import decode
from farm.manifest import read_jobs
from farm.reporting.explain import explain_misses, explain_nodes
from tests.farm.cli.surface import surface as farm_surface
from tests.passes.surface import surface as passes_surface
from tests.releases.models import weights
from tests.releases.stored import RELEASED, RELEASES, SECOND


@pytest.fixture(params=RELEASES, ids=lambda release: release.name)
def release(request):
    return request.param


def lookup(ids, gain=None):
    held = weights("lookup")
    rows = held["table"][ids + 2] + held["place_table"][: ids.shape[1]]
    return np.maximum(rows * (held["gain"] if gain is None else gain) @ held["w"], 0)


def assert_holds(opened, stored, place=""):
    """Later releases may add fields, and raise the format."""
    if isinstance(stored, dict):
        for key in stored.keys() - {"format"}:
            assert key in opened, f"{place}.{key}"
            assert_holds(opened[key], stored[key], f"{place}.{key}")
    elif isinstance(stored, list):
        for number, pair in enumerate(zip(opened, stored, strict=True)):
            assert_holds(*pair, f"{place}[{number}]")
    else:
        assert opened == stored, place


@pytest.mark.parametrize("shape", [(1, 4), (3, 7), (2, 16)])
def test_a_bundle_gives_the_right_numbers(release, shape):
    session = farm.load(release / "build/lookup")
    ids = np.random.default_rng(0).integers(-22, 18, shape)
    gain = np.arange(8, dtype=np.float32)
    np.testing.assert_array_equal(session.run(None, {"ids": ids})[0], lookup(ids), strict=True)
    np.testing.assert_array_equal(session.run(None, {"ids": ids, "gain": gain})[0], lookup(ids, gain))
    assert [each.name for each in session.get_inputs()] == ["ids"]
    assert [each.name for each in session.get_overridable_initializers()] == ["gain"]


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        (np.full((1, 4), 18), 'node "words" the index 20'),
        (np.full((2, 3), -23), 'node "words" the index -21'),
        (np.zeros((1, 17), np.int64), 'node "positions" the index 16'),
    ],
)
def test_a_bundle_keeps_its_index_guards(release, ids, message):
    with pytest.raises(farm.InputError, match=message):
        farm.load(release / "build/lookup").run(None, {"ids": ids})


def test_a_bundle_runs_its_fallback_steps(release):
    held, x = weights("mixed"), np.random.default_rng(0).standard_normal((5, 8), np.float32)
    product = x @ held["w"]
    (y,) = farm.load(release / "build/mixed").run(None, {"x": x})
    np.testing.assert_allclose(y, product / (1 + abs(product)) + held["bias"], atol=1e-5, strict=True)
    (y,) = farm.load(RELEASED / "build/rejected").run(None, {"x": x[0, :4]})
    np.testing.assert_array_equal(y, np.maximum(x[0, :4], 0))


def test_a_bundle_is_verified_explained_and_exported(release, tmp_path):
    assert farm.verify(release / "build/mixed", model=release / "mixed.onnx").ok
    lines = explain_nodes(release / "build/mixed", "Softsign")
    assert ["opted out" in line for line in lines] == [True] * (2 if release == RELEASED else 1)
    assert len(explain_misses(release / "build/lookup")) == 4
    flags = farm.export(release / "build/lookup", tmp_path, target="aarch64", dims={"batch": 1, "length": 4})
    assert "--function=main" in flags.read_text()


def test_every_cache_entry_opens(release):
    cache = Cache(release / "cache", read_only=True, warn=pytest.fail)
    entries = [decode(file.read_bytes(), file.name) for file in release.glob("cache/entries/*/*")]
    assert {entry.key.kind for entry in entries} == {
        "code",
        "verdict",
        "plan",
        "link",
        *(("reliance", "size") if release == SECOND else ()),
    }
    assert (cache.verify().sound, cache.stats().entries) == (len(entries), len(entries))
    for entry in entries:
        assert cache.get(Key(entry.key.kind, entry.key.ingredients)) == entry.payload


def test_the_first_manifest_gives_the_same_jobs():
    first, second, third = read_jobs(RELEASED / "jobs.yaml").jobs
    assert (first.name, first.model) == ("lookup", str(RELEASED.resolve() / "lookup.onnx"))
    assert first.bindings == ({"batch": 1, "length": 4}, {})
    assert [target.name for target in second.targets] == ["x86-64", "aarch64"]
    assert (second.options.min_cluster_size, second.options.opt_out) == (1, ("Softsign",))
    assert (third.options.compiler_flags, third.options.dump_pass_ir) == (("--iree-no-such-flag",), True)


def test_the_second_manifest_gives_the_same_jobs():
    jobs = {job.name: job for job in read_jobs(SECOND / "jobs.yaml").jobs}
    assert " ".join(jobs) == "lookup lengths mixed rejected pair branching pinned noisy chat"
    assert jobs["lengths"].bindings == ({"batch": 1, "length": 4}, {"batch": 1, "length": 8})
    assert [target.name for target in jobs["pinned"].targets] == ["x86-64-v3"]


def test_the_report_opens_with_every_field(release):
    text = (release / "build/report.json").read_text()
    report = farm.Report.model_validate_json(text)
    assert [job.name for job in report.jobs if job.error] == ["rejected"] * (release == SECOND)
    assert_holds(report.model_dump(mode="json"), json.loads(text))


def promises(lines):
    """A field may gain values, and may lose none."""
    for line in lines:
        head, is_choice, values = line.partition("Literal[")
        yield from (head + value for value in re.findall("'[^']*'", values)) if is_choice else [line]


def test_every_public_name_is_still_there(release):
    promised = set(promises((release / "surface.txt").read_text().splitlines()))
    assert promised - set(promises([*farm_surface(), *passes_surface()])) == set()
