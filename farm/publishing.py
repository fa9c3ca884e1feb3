"""Writes a build's report into its output folder."""

from farm.errors import FarmError
from farm.output import OutputFolder
from farm.report import Report


def publish_report(output: OutputFolder, report: Report) -> None:
    try:
        output.write(output.path / "report.json", report.model_dump_json(indent=1).encode())
    except OSError as error:
        raise FarmError(f"cannot write the report in {output.path}: {error.strerror}") from None
