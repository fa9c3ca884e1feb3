"""Files in today's formats, beside the first release's."""

import farm
from tests.harness.fake_worker import FakeWorker
from tests.releases.stored import RELEASED


def build_without_compiling(folder):
    """Returns the bundle. The cache is `folder/cache`."""
    with FakeWorker().in_place():
        report = farm.build(
            RELEASED / "lookup.onnx",
            options={"opt_out": "*"},
            output=folder / "build",
            cache=folder / "cache",
        )
    assert report.ok, report.jobs[0].error
    return folder / "build" / "lookup"
