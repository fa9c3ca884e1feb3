"""Work that a failed job shared with one that was built is listed under the one that was built."""

import pytest

from farm.reporting.credit import credited
from tests.farm.reporting import reports
from tests.farm.reporting.reports import changed

PLAIN = reports.SMALL[1]


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    reports.save_models(folder := tmp_path_factory.mktemp("credit"))
    report = reports.build(
        folder, "both", [{**PLAIN, "name": "gated", "expect": {"max_fallback_nodes": 0}}, PLAIN]
    )
    assert [job.status for job in report.jobs] == ["failed", "ok"]
    return report


def test_a_shared_compile_goes_to_the_job_that_was_built(report):
    assert [(record.task, record.job) for record in report.core_usage.records] == [("compile", "plain")]


@pytest.mark.parametrize("task", ["compile", "link"])
@pytest.mark.parametrize("is_same_code", [True, False])
def test_work_on_code_of_its_own_stays_with_the_failed_job(report, task, is_same_code):
    failed, built = report.jobs
    (record,), (variant,) = report.core_usage.records, built.variants
    record = changed(record, job="gated", task=task, shard=record.shard * (task == "compile"))
    if not is_same_code:
        shards = tuple(changed(shard, key=shard.key | {"flags": "other"}) for shard in variant.shards)
        built = changed(built, variants=(changed(variant, shards=shards),))
    usage = credited(changed(report.core_usage, records=(record,)), [failed, built])
    assert usage.records[0].job == ("plain" if is_same_code else "gated")
