"""Answers the request in the current folder."""

import os
from pathlib import Path

from farm.checkpoints.checkpoint import Checkpoint
from farm.checkpoints.exporting import ANSWER, CHECKPOINT, REQUEST, ExportAnswer, ExportRequest
from farm.model.source import Source
from farm_runtime.errors import UsageError


def main() -> None:
    request = ExportRequest.unpack(Path(REQUEST).read_bytes())
    os.environ |= {"HF_HUB_DISABLE_TELEMETRY": "1", "ORT_DISABLE_TELEMETRY": "1", "OMP_NUM_THREADS": "1"}
    if not request.trust_code:
        os.environ["HF_HUB_OFFLINE"] = "1"
    os.environ["HF_MODULES_CACHE"] = str(Path("modules").absolute())
    from farm.checkpoints.pytorch.export import Export

    try:
        answer = Export(Checkpoint(Source.find(os.path.abspath(CHECKPOINT))), request, Path.cwd()).run()  # noqa: PTH100
    except UsageError as error:
        answer = ExportAnswer(refusal=str(error))
    Path(ANSWER).write_bytes(answer.pack())
    os._exit(0)  # Taking torch apart takes seconds.


main()
