"""Export the architectures with random weights. Needs the `export` extra and timm, and downloads nothing.

python -m benchmarks.architectures.export -o models/architectures --only bert resnet
"""

import argparse
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import timm
import torch
import transformers

from benchmarks.architectures.catalogue import (
    ARCHITECTURES,
    EXPORTERS,
    Architecture,
    Input,
    export_path,
    refusal_path,
)

_TORCHSCRIPT_OPSET = 18


class _Positional(torch.nn.Module):  # type: ignore[misc]
    """Takes and gives flat tensors."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.architecture = architecture
        if architecture.library == "timm":
            self.model = timm.create_model(architecture.model, **architecture.settings)
        else:
            model = getattr(transformers, architecture.model)
            self.model = model(model.config_class(**architecture.settings, use_cache=False))

    def forward(self, *tensors: Any) -> tuple[Any, ...]:
        if self.architecture.library == "timm":
            return (self.model(*tensors),)
        return tuple(self.model(**dict(zip(self.architecture.inputs, tensors, strict=True))).values())


def _example(spec: Input) -> Any:
    """An exporter would take a batch of 1 for a constant, and would ignore a mask that hides nothing."""
    shape = (2, *spec.shape[1:])
    if spec.holds == "mask":
        mask = torch.ones(shape, dtype=torch.int64)
        mask[-1, -1] = 0
        return mask
    return torch.randint(100, 1000, shape) if spec.holds == "tokens" else torch.randn(shape)


def _make_lifelike(module: Any, examples: Sequence[Any]) -> None:
    """A new model's biases are all 0, and many of its scales 0 or 1, which lets an exporter drop or merge them."""
    for name, parameter in module.named_parameters():
        if parameter.min() == parameter.max():
            if parameter.ndim == 1 and not name.endswith("bias"):
                parameter.uniform_(0.5, 1)
            else:
                parameter.normal_(0, 0.02)
    # Batch norms learn the statistics of one batch, so that activations neither vanish nor explode.
    for norm in module.modules():
        if isinstance(norm, torch.nn.BatchNorm2d):
            norm.train().momentum = 1.0
    module(*examples)
    module.eval()


def _export(architecture: Architecture, exporter: str, path: Path) -> None:
    torch.manual_seed(0)
    module = _Positional(architecture).eval()
    examples = tuple(map(_example, architecture.inputs.values()))
    _make_lifelike(module, examples)
    axes = {name: dict(spec.dynamic) for name, spec in architecture.inputs.items()}
    options: dict[str, Any] = (
        {"dynamo": True, "dynamic_shapes": (tuple(axes.values()),)}
        if exporter == "dynamo"
        else {"dynamo": False, "dynamic_axes": axes, "opset_version": _TORCHSCRIPT_OPSET}
    )
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        torch.onnx.export(
            module, examples, f"{scratch}/{path.name}", input_names=list(axes), verbose=False, **options
        )
        # The model's file comes last, so an export that was cut short is made again.
        for file in sorted(Path(scratch).iterdir(), key=lambda file: file.name == path.name):
            shutil.move(file, path.parent)


def main() -> None:
    parser = argparse.ArgumentParser(description="Export the architectures that are not yet in the folder.")
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="DIR")
    parser.add_argument("--only", nargs="+", choices=ARCHITECTURES, default=ARCHITECTURES, metavar="NAME")
    parser.add_argument("--exporter", nargs="+", choices=EXPORTERS, default=EXPORTERS)
    arguments = parser.parse_args()
    arguments.output.mkdir(parents=True, exist_ok=True)
    transformers.logging.set_verbosity_error()
    for exporter in arguments.exporter:
        for name in arguments.only:
            path, refusal = (find(arguments.output, name, exporter) for find in (export_path, refusal_path))
            if path.exists() or refusal.exists():
                continue
            try:
                with torch.no_grad():
                    _export(ARCHITECTURES[name], exporter, path)
                print(path, flush=True)
            except torch.onnx.OnnxExporterError as error:
                refusal.write_text(str(error))
                print(refusal, flush=True)


if __name__ == "__main__":
    main()
