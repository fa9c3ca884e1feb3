"""Writes a build's report into its output folder: as data, as a page and as a trace."""

from farm.output.ownership import DATA, PAGE, TRACE
from farm.output.store import Output
from farm.reporting.pages.html import report_page
from farm.reporting.pages.trace import report_trace
from farm.reporting.report import Report
from farm_runtime.errors import FarmError

__all__ = ["PAGE", "publish_report"]


def publish_report(output: Output, report: Report) -> None:
    data = report.model_dump_json(indent=1).encode()
    try:
        output.write_report(DATA, data)
        output.write_report(PAGE, report_page(data))
        output.write_report(TRACE, report_trace(report))
    except OSError as error:
        raise FarmError(f"cannot write the report in {output.path}: {error.strerror}") from None
