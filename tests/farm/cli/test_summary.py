"""What the summary says of builds that are slow or hard to bring about, on a real report with fields changed."""

from pathlib import Path

import pytest

from farm.cli.summary import build_summary
from farm.reporting.report import Fallback
from farm.reporting.text import duration, size
from workers.messages.results import Candidate, Spent


@pytest.fixture
def summary(first_build):
    def changed(shard=None, tuned=(), **variant):
        report = first_build[1]
        (job,) = report.jobs
        shards = (job.variants[0].shards[0].model_copy(update=shard),)
        variants = (job.variants[0].model_copy(update={"shards": shards, **variant}),)
        report = report.model_copy(update={"jobs": (job.model_copy(update={"variants": variants}),)})
        return "\n".join(build_summary(report, Path("out"), tuned))

    return changed


def test_a_plain_build_has_no_caveats(summary):
    assert [line.split(":")[0] for line in summary().splitlines() if line.startswith(" " * 4)] == []
    assert "reproducers" not in summary()


def test_caveats(summary):
    assert "unchecked: 1 shard (the check is off)" in summary(
        {"check": "unchecked", "unchecked_reason": "the check is off"}
    )
    assert "the code for vulkan has not run" in summary({"check": "passed_on_host"}, target="vulkan")
    capped = Spent(analysis="reachability", allowance=1, spent=1, capped=True)
    assert "capped analyses: reachability (1x)" in summary({"analyses": (capped,)})


def test_fallbacks_take_a_few_lines_however_many_they_are(summary):
    fallbacks = [
        Fallback(node=f"n{n}", op=f"Op{n % 50}", reason="no\nway", reproducer="r") for n in range(5000)
    ]
    text = summary(fallbacks=tuple(fallbacks), fallback_nodes=5000)
    assert "5,000 fall back\n    on onnxruntime: 100 Op0 (no)\n" in text
    assert "and 45 more, in the report\n  reproducers: out/reproducers/model\n" in text


def test_tuning_shows_each_candidates_time(summary):
    candidates = (
        Candidate(recipe="plain", flags=("--a", "--b"), latency=0.0123),
        Candidate(recipe="best", flags=("--a", "--c"), latency=0.00045),
    )
    text = summary({"recipe": "best", "flags": ("--cpu", "--a", "--c"), "candidates": candidates}, {"model"})
    assert "chosen: best, 450 us a call: --cpu --a --c\n" in text
    assert "alternative: plain, 12.3 ms a call: with --b, without --c\n" in text


def test_numbers():
    assert list(map(duration, (0.9994, 0.9996, 179.6))) == ["999 ms", "1.0 s", "3 min 0 s"]
    assert list(map(size, (0, 999, 999_600))) == ["0 B", "999 B", "1 MB"]
