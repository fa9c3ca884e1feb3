"""A program that converts a `.pt2` file to ONNX: `python pt2_export.py PROGRAM.pt2 MODEL.onnx`.

If it fails, the last line on its standard error says why.
"""

import os
import pickle
import sys
from typing import Any


def load_tensors_only(path: str) -> Any:
    # This overrules torch.export.load, which tries again without the limit.
    os.environ["TORCH_FORCE_WEIGHTS_ONLY_LOAD"] = "1"
    os.environ.pop("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", None)
    import torch

    try:
        return torch.export.load(path)
    except pickle.UnpicklingError:
        sys.exit(
            "it holds pickled objects that are not tensors; load it yourself, and give `torch.onnx.export(it)`"
        )
    except Exception:  # Its message only points at its log.
        sys.exit(f"torch.export.load of release {torch.__version__} cannot read it; call that to see why")


def save_as_onnx(program: Any, path: str) -> None:
    import torch

    try:
        torch.onnx.export(program, verbose=False).save(path, external_data=True)
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        sys.exit(f"{type(cause).__name__}: {str(cause).strip()}".splitlines()[0])


if __name__ == "__main__":
    save_as_onnx(load_tensors_only(sys.argv[1]), sys.argv[2])
