"""A checkpoint's model in PyTorch, in float32."""

import inspect
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
import transformers

from farm.checkpoints.checkpoint import Checkpoint
from farm.checkpoints.pytorch.pooling import sentence_modules
from farm.checkpoints.sentences import EMBEDDING
from farm_runtime.errors import UsageError


class Network(torch.nn.Module):  # type: ignore[misc]
    """Its `forward` gives plain tensors by name."""

    def __init__(self, checkpoint: Checkpoint, *, trust_code: bool) -> None:
        super().__init__()
        self.folder: Path = checkpoint.source.path.parent
        self.config = config = _config(checkpoint, trust_code)
        self.pooling = sentence_modules(checkpoint)
        trust = {"trust_remote_code": trust_code}
        kind = _class_of(config, is_pooled=bool(self.pooling), trust_code=trust_code)
        self.model, notes = kind.from_pretrained(
            self.folder,
            config=config,
            dtype=torch.float32,
            use_safetensors=True,
            output_loading_info=True,
            **trust,
        )
        self.lacking = {f"model.{name}" for name in notes["missing_keys"]}
        """What transformers has made up, since the checkpoint does not have it."""
        self.left_out: Collection[str] = ()
        """Of the outputs."""
        self.arguments = inspect.signature(self.model.forward).parameters
        self.is_decoder = self.model.can_generate() and not config.is_encoder_decoder and not self.pooling
        self.eval().requires_grad_(False)

    def forward(self, **inputs: Any) -> dict[str, Any]:
        taken = {name: each for name, each in inputs.items() if name in self.arguments}
        result = self.model(**taken, **({"use_cache": False} if "use_cache" in self.arguments else {}))
        outputs = {name: each for name, each in result.items() if torch.is_tensor(each)}
        if self.pooling:
            embedding = self.pooling[0](outputs["last_hidden_state"], inputs["attention_mask"])
            outputs[EMBEDDING] = self.pooling[1:](embedding)
        return {name: each for name, each in outputs.items() if name not in self.left_out}

    def weights(self) -> dict[str, Any]:
        """All that come from the checkpoint."""
        return {name: each for name, each in self.state_dict().items() if name not in self.lacking}


def _config(checkpoint: Checkpoint, trust_code: bool) -> Any:
    kind = checkpoint.config.get("model_type")
    if (
        kind is not None
        and kind not in transformers.CONFIG_MAPPING
        and not (checkpoint.own_code and trust_code)
    ):
        raise _unknown(kind, has_code=bool(checkpoint.own_code))
    config = transformers.AutoConfig.from_pretrained(
        checkpoint.source.path.parent, trust_remote_code=trust_code
    )
    config.return_dict = True
    return config


def _class_of(config: Any, *, is_pooled: bool, trust_code: bool) -> Any:
    """The one that saved the checkpoint. sentence-transformers runs no head."""
    saved_by, own = (config.architectures or [None])[0], getattr(config, "auto_map", None) or {}
    if is_pooled and type(config) in transformers.MODEL_FOR_TEXT_ENCODING_MAPPING:
        return transformers.AutoModelForTextEncoding
    if saved_by is None and getattr(config, "pretrained_cfg", None) and config.num_labels:  # timm saved it.
        return transformers.AutoModelForImageClassification
    if is_pooled or saved_by is None:
        return transformers.AutoModel
    loaders = [loader for loader, place in own.items() if str(place).endswith(f".{saved_by}")]
    kind = getattr(transformers, loaders[0] if loaders and trust_code else saved_by, None)
    if not hasattr(kind, "from_pretrained"):
        raise _unknown(saved_by, has_code=bool(loaders))
    return kind


def _unknown(architecture: object, *, has_code: bool) -> UsageError:
    advice = (
        "it brings its own code. If you trust its author, build it with `--set trust_code=true`"
        if has_code
        else "upgrade transformers, or export the model yourself with `torch.onnx.export` and build that file"
    )
    return UsageError(
        f'transformers {transformers.__version__} does not know the architecture "{architecture}"; {advice}'
    )
