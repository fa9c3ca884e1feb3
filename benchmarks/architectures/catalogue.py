"""The architectures, at the widths of their best-known checkpoints, and the call that each is timed on."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

EXPORTERS = ("dynamo", "torchscript")


@dataclass(frozen=True)
class Input:
    shape: tuple[int, ...]
    """In the timed call."""
    dynamic: Mapping[int, str]
    holds: Literal["tokens", "mask", "floats"] = "floats"


@dataclass(frozen=True)
class Architecture:
    library: Literal["transformers", "timm"]
    model: str
    """A class of transformers, or a model's name in timm."""
    inputs: Mapping[str, Input]
    settings: Mapping[str, Any] = field(default_factory=dict)


_BATCH = {0: "batch"}
_TEXT = {
    "input_ids": Input((1, 128), _BATCH | {1: "length"}, "tokens"),
    "attention_mask": Input((1, 128), _BATCH | {1: "length"}, "mask"),
}
_SOUND = {"input_values": Input((1, 48_000), _BATCH | {1: "samples"})}
_SQUARE = {"pixel_values": Input((1, 3, 224, 224), _BATCH)}
_IMAGE = {"pixel_values": Input((1, 3, 224, 224), _BATCH | {2: "height", 3: "width"})}
_TWO_A_STAGE = (2, 2, 2, 2)


def _transformers(model: str, inputs: Mapping[str, Input], **settings: Any) -> Architecture:
    return Architecture("transformers", model, inputs, settings)


def _stack(model: str, inputs: Mapping[str, Input] = _TEXT, **settings: Any) -> Architecture:
    return _transformers(model, inputs, num_hidden_layers=2, **settings)


def _timm(model: str, **settings: Any) -> Architecture:
    return Architecture("timm", model, _IMAGE, settings)


ARCHITECTURES = {
    "bert": _stack("BertModel"),
    "distilbert": _stack("DistilBertForSequenceClassification"),
    "roberta": _stack("RobertaForTokenClassification", max_position_embeddings=514),
    "mpnet": _stack("MPNetModel", max_position_embeddings=514),
    "deberta-v2": _stack(
        "DebertaV2ForSequenceClassification",
        hidden_size=768,
        num_attention_heads=12,
        intermediate_size=3072,
        relative_attention=True,
        position_buckets=256,
        pos_att_type=["p2c", "c2p"],
        norm_rel_ebd="layer_norm",
        share_att_key=True,
        position_biased_input=False,
    ),
    "modernbert": _stack("ModernBertModel"),
    "albert": _stack("AlbertModel", hidden_size=768, num_attention_heads=12, intermediate_size=3072),
    "t5-encoder": _stack("T5EncoderModel", d_ff=1024, num_heads=6, feed_forward_proj="gated-gelu"),
    "gpt2": _stack("GPT2LMHeadModel"),
    "llama": _stack(
        "LlamaForCausalLM",
        hidden_size=576,
        intermediate_size=1536,
        num_attention_heads=9,
        num_key_value_heads=3,
        vocab_size=49_152,
        tie_word_embeddings=True,
    ),
    "qwen3": _stack(
        "Qwen3Model", hidden_size=1024, intermediate_size=3072, num_attention_heads=16, num_key_value_heads=8
    ),
    "wav2vec2": _stack("Wav2Vec2ForCTC", _SOUND),
    "wavlm": _stack(
        "WavLMModel", _SOUND | {"attention_mask": Input((1, 48_000), _BATCH | {1: "samples"}, "mask")}
    ),
    "whisper-encoder": _transformers(
        "WhisperForAudioClassification", {"input_features": Input((1, 80, 3000), _BATCH)}, encoder_layers=2
    ),
    "ast": _stack(
        "ASTForAudioClassification", {"input_values": Input((1, 128, 128), _BATCH)}, max_length=128
    ),
    "vit": _stack("ViTForImageClassification", _SQUARE),
    "clip-vision": _stack("CLIPVisionModelWithProjection", _SQUARE),
    "dinov2": _stack("Dinov2Model", _IMAGE, hidden_size=384, num_attention_heads=6, image_size=518),
    "swin": _transformers("SwinForImageClassification", _SQUARE, depths=_TWO_A_STAGE),
    "beit": _stack("BeitForImageClassification", _SQUARE, use_relative_position_bias=True),
    "segformer": _transformers("SegformerForSemanticSegmentation", _IMAGE, num_labels=150),
    "mobilevit": _transformers(
        "MobileViTForImageClassification", {"pixel_values": Input((1, 3, 256, 256), _BATCH)}
    ),
    "resnet": _transformers("ResNetForImageClassification", _IMAGE, depths=_TWO_A_STAGE, num_labels=1000),
    "resnext": _timm("resnext50_32x4d", layers=_TWO_A_STAGE),
    "regnet": _timm("regnety_008"),
    "densenet": _timm("densenet121"),
    "mobilenet-v2": _timm("mobilenetv2_100"),
    "mobilenet-v3": _timm("mobilenetv3_large_100"),
    "efficientnet": _timm("efficientnet_b0"),
    "convnext": _transformers("ConvNextForImageClassification", _IMAGE, depths=_TWO_A_STAGE, num_labels=1000),
    "bit": _transformers("BitForImageClassification", _IMAGE, depths=_TWO_A_STAGE, num_labels=1000),
    "poolformer": _transformers(
        "PoolFormerForImageClassification", _IMAGE, depths=_TWO_A_STAGE, num_labels=1000
    ),
    "inception": _timm("inception_v3"),
}


def export_path(folder: Path, name: str, exporter: str) -> Path:
    return folder / f"{name}-{exporter}.onnx"


def refusal_path(folder: Path, name: str, exporter: str) -> Path:
    """Holds the exporter's error, if it could not export the architecture."""
    return folder / f"{name}-{exporter}.refused"
