"""Export real models from the Hugging Face hub with torch.onnx. Needs the `export` extra.

python -m benchmarks.export_models bert gpt2 --exporter dynamo --layers 2 -o models
"""

import argparse
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

OPSET = 18
EXPORTERS = ("torchscript", "dynamo")

# Example sizes differ from each other and from 1, or an exporter would take them for equal or constant.
_BATCH, _LENGTH, _PAST, _DECODED = 2, 7, 5, 3
_BATCH_AXIS = {0: "batch_size"}
_TOKEN_AXES = {0: "batch_size", 1: "sequence_length"}

Axes = Mapping[int, str]


@dataclass(frozen=True)
class _Signature:
    """A call on flat tensors: each input's example and dynamic axes, and each output's axes."""

    call: Callable[..., Sequence[Any]]
    inputs: Mapping[str, tuple[Any, Axes]]
    outputs: Mapping[str, Axes]


def _by_keyword(
    model: Any, inputs: Mapping[str, tuple[Any, Axes]], outputs: Mapping[str, Axes]
) -> _Signature:
    def call(*tensors: Any) -> list[Any]:
        result = model(**dict(zip(inputs, tensors, strict=True)))
        return [result[name] for name in outputs]

    return _Signature(call, inputs, outputs)


def _tokens(length: int = _LENGTH) -> Any:
    return torch.randint(100, 1000, (_BATCH, length))


def _mask(length: int = _LENGTH) -> Any:
    # With no padding in the example, transformers would trace a path that ignores the mask.
    mask = torch.ones((_BATCH, length), dtype=torch.int64)
    mask[-1, -1] = 0
    return mask


def _text_inputs() -> dict[str, tuple[Any, Axes]]:
    return {"input_ids": (_tokens(), _TOKEN_AXES), "attention_mask": (_mask(), _TOKEN_AXES)}


def _text_encoder(model: Any) -> _Signature:
    inputs = _text_inputs() | {"token_type_ids": (torch.zeros_like(_tokens()), _TOKEN_AXES)}
    return _by_keyword(model, inputs, {"last_hidden_state": _TOKEN_AXES, "pooler_output": _BATCH_AXIS})


def _sentence_encoder(model: Any) -> _Signature:
    return _by_keyword(
        model, _text_inputs(), {"last_hidden_state": _TOKEN_AXES, "pooler_output": _BATCH_AXIS}
    )


def _pair_scorer(model: Any) -> _Signature:
    return _by_keyword(model, _text_encoder(model).inputs, {"logits": _BATCH_AXIS})


def _language_model(model: Any) -> _Signature:
    return _by_keyword(model, _text_inputs(), {"logits": _TOKEN_AXES})


def _cached_language_model(model: Any) -> _Signature:
    config = model.config
    slots = [f"{layer}.{part}" for layer in range(config.num_hidden_layers) for part in ("key", "value")]
    past_shape = (_BATCH, config.num_key_value_heads, _PAST, config.head_dim)
    inputs: dict[str, tuple[Any, Axes]] = {
        "input_ids": (_tokens(), _TOKEN_AXES),
        "attention_mask": (_mask(_PAST + _LENGTH), _BATCH_AXIS | {1: "total_sequence_length"}),
        "position_ids": (torch.arange(_PAST, _PAST + _LENGTH).repeat(_BATCH, 1), _TOKEN_AXES),
    }
    outputs: dict[str, Axes] = {"logits": _TOKEN_AXES}
    for slot in slots:
        inputs[f"past_key_values.{slot}"] = torch.randn(past_shape), _BATCH_AXIS | {2: "past_sequence_length"}
        outputs[f"present.{slot}"] = _BATCH_AXIS | {2: "total_sequence_length"}

    def call(input_ids: Any, attention_mask: Any, position_ids: Any, *past: Any) -> list[Any]:
        cache = transformers.DynamicCache(config=config)
        for layer, key, value in zip(cache.layers, past[::2], past[1::2], strict=True):
            # `update` would concatenate onto an empty tensor, and the tracer would record that.
            layer.lazy_initialization(key, value)
            layer.keys, layer.values = key, value
        result = model(input_ids, attention_mask, position_ids, past_key_values=cache, use_cache=True)
        return [result.logits, *(tensor for layer in cache.layers for tensor in (layer.keys, layer.values))]

    return _Signature(call, inputs, outputs)


def _image_classifier(model: Any) -> _Signature:
    inputs = {"pixel_values": (torch.randn(_BATCH, 3, 224, 224), _BATCH_AXIS)}
    return _by_keyword(model, inputs, {"logits": _BATCH_AXIS})


def _sound_to_letters(model: Any) -> _Signature:
    inputs = {"input_values": (torch.randn(_BATCH, 16000), _BATCH_AXIS | {1: "samples"})}
    return _by_keyword(model, inputs, {"logits": _BATCH_AXIS | {1: "frames"}})


def _speech_to_text(model: Any) -> _Signature:
    features = torch.randn(_BATCH, model.config.num_mel_bins, 2 * model.config.max_source_positions)
    inputs = {"input_features": (features, _BATCH_AXIS), "decoder_input_ids": (_tokens(), _TOKEN_AXES)}
    return _by_keyword(model, inputs, {"logits": _TOKEN_AXES})


def _text_to_text(model: Any) -> _Signature:
    decoded_axes = _BATCH_AXIS | {1: "decoder_sequence_length"}
    inputs = _text_inputs() | {"decoder_input_ids": (_tokens(_DECODED), decoded_axes)}
    return _by_keyword(model, inputs, {"logits": decoded_axes})


@dataclass(frozen=True)
class _Source:
    repository: str | None
    """None for EfficientNet-B0 with random weights."""
    loader: str
    signature: Callable[[Any], _Signature]
    depth_settings: tuple[str, ...] = ("num_hidden_layers",)


_SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODELS = {
    "bert": _Source("google-bert/bert-base-uncased", "AutoModel", _text_encoder),
    "minilm": _Source("sentence-transformers/all-MiniLM-L6-v2", "AutoModel", _text_encoder),
    "e5": _Source("intfloat/e5-small-v2", "AutoModel", _text_encoder),
    "reranker": _Source(
        "cross-encoder/ms-marco-MiniLM-L6-v2", "AutoModelForSequenceClassification", _pair_scorer
    ),
    "mpnet": _Source("sentence-transformers/all-mpnet-base-v2", "AutoModel", _sentence_encoder),
    "gpt2": _Source("openai-community/gpt2", "AutoModelForCausalLM", _language_model),
    "smollm2": _Source(_SMOLLM2, "AutoModelForCausalLM", _language_model),
    "smollm2-kv": _Source(_SMOLLM2, "AutoModelForCausalLM", _cached_language_model),
    "resnet50": _Source("microsoft/resnet-50", "AutoModelForImageClassification", _image_classifier, ()),
    "vit": _Source("google/vit-base-patch16-224", "AutoModelForImageClassification", _image_classifier),
    "efficientnet": _Source(None, "AutoModelForImageClassification", _image_classifier, ()),
    "wav2vec2": _Source("facebook/wav2vec2-base-960h", "AutoModelForCTC", _sound_to_letters),
    "whisper": _Source(
        "openai/whisper-tiny",
        "AutoModelForSpeechSeq2Seq",
        _speech_to_text,
        ("encoder_layers", "decoder_layers"),
    ),
    "t5": _Source(
        "google-t5/t5-small", "AutoModelForSeq2SeqLM", _text_to_text, ("num_layers", "num_decoder_layers")
    ),
}


class _FlatModule(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, model: Any, signature: _Signature) -> None:
        super().__init__()
        self.model = model
        self._call = signature.call

    def forward(self, *tensors: Any) -> tuple[Any, ...]:
        return tuple(self._call(*tensors))


def load_model(name: str, layers: int | None = None) -> Any:
    """The torch model with its published weights, in float32, cut to its first `layers` if given."""
    source = MODELS[name]
    if source.repository is None:
        return _random_efficientnet()
    config = transformers.AutoConfig.from_pretrained(source.repository)
    config.use_cache = False
    if layers is not None:
        for setting in source.depth_settings:
            setattr(config, setting, layers)
    loader = getattr(transformers, source.loader)
    return loader.from_pretrained(source.repository, config=config, dtype=torch.float32).eval()


def _random_efficientnet() -> Any:
    """Its norms learn the statistics of one batch, so that activations neither vanish nor explode."""
    torch.manual_seed(0)
    config = transformers.EfficientNetConfig(
        width_coefficient=1.0, depth_coefficient=1.0, image_size=224, hidden_dim=1280, num_labels=1000
    )
    model = transformers.EfficientNetForImageClassification(config)
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.reset_parameters()
            module.momentum = 1.0
    with torch.no_grad():
        model.train()(torch.randn(4, 3, 224, 224))
    return model.eval()


def export_model(name: str, exporter: str, folder: Path, layers: int | None = None) -> Path:
    """Write `<name>-<exporter>[-<layers>l].onnx`. Dynamo puts the weights in a file beside it."""
    model = load_model(name, layers)
    signature = MODELS[name].signature(model)
    input_axes = {input_name: axes for input_name, (_, axes) in signature.inputs.items()}
    dims: dict[str, Any] = (
        {"dynamic_shapes": (tuple(input_axes.values()),)}
        if exporter == "dynamo"
        else {"dynamic_axes": input_axes | dict(signature.outputs)}
    )
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{name}-{exporter}{f'-{layers}l' if layers else ''}.onnx"
    with torch.no_grad():
        torch.onnx.export(
            _FlatModule(model, signature).eval(),
            tuple(example for example, _ in signature.inputs.values()),
            str(path),
            input_names=list(signature.inputs),
            output_names=list(signature.outputs),
            opset_version=OPSET,
            dynamo=exporter == "dynamo",
            verbose=False,
            **dims,
        )
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description="Export real models to ONNX, with dynamic dims.")
    parser.add_argument("names", nargs="+", choices=MODELS, metavar="NAME", help=", ".join(MODELS))
    parser.add_argument("--exporter", choices=EXPORTERS, default="dynamo")
    parser.add_argument("--layers", type=int, help="keep only the first LAYERS layers")
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="DIR")
    arguments = parser.parse_args()
    if arguments.layers is not None:
        if arguments.layers < 1:
            parser.error(f"--layers must be at least 1, not {arguments.layers}")
        for name in arguments.names:
            if not MODELS[name].depth_settings:
                parser.error(f"{name} is not a stack of equal layers; export it without --layers")
    transformers.logging.set_verbosity_error()
    for name in arguments.names:
        print(export_model(name, arguments.exporter, arguments.output, arguments.layers), flush=True)


if __name__ == "__main__":
    main()
