"""Decoders with a real model's widths, few layers and random weights, as onnxruntime-genai's builder writes them.

python -m benchmarks.random_decoders gemma3 lfm2 --precision int4 fp32 -o models

Each goes to a folder such as `models/gemma3-int4`. Needs the `export` extra.
"""

import argparse
import importlib
import json
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers

VOCABULARY = 4000
"""A real one would hide the few layers behind the last product. The builder takes any layer this wide for that."""
_CONTEXT = 8192
_END = "<|end|>"
_CHAT = "{% for message in messages %}{{ message.role }}: {{ message.content }}" + _END + "{% endfor %}"
_CHAT += "{% if add_generation_prompt %}assistant: {% endif %}"
_SMALL_VISION = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}


def _sizes(hidden: int, inner: int, heads: int, key_heads: int, *layers: str) -> dict[str, Any]:
    return {
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads,
        "num_hidden_layers": len(layers),
        "layer_types": list(layers),
    }


_FULL, _SLIDING, _LINEAR = "full_attention", "sliding_attention", "linear_attention"
_QWEN_POSITIONS = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25}
_QWEN_POSITIONS |= {"mrope_section": [11, 11, 10], "mrope_interleaved": True}
_PHI_POSITIONS = {"type": "longrope", "rope_type": "longrope", "partial_rotary_factor": 0.75}
_PHI_POSITIONS |= {"short_factor": [1.0] * 48, "long_factor": [1.0 + pair for pair in range(48)]}
DECODERS: dict[str, tuple[str, dict[str, Any]]] = {
    # Gemma 3 1B
    "gemma3": (
        "Gemma3ForCausalLM",
        _sizes(1152, 6912, 4, 1, *[_SLIDING] * 5, _FULL) | {"head_dim": 256, "sliding_window": 512},
    ),
    # Gemma 2 2B, which caps its scores
    "gemma2": ("Gemma2ForCausalLM", _sizes(2304, 9216, 8, 4, _SLIDING, _FULL)),
    # Phi-4-mini, which changes its rotary tables as the text grows long
    "phi4": (
        "Phi3ForCausalLM",
        _sizes(3072, 8192, 24, 8, _FULL, _FULL) | {"rope_parameters": _PHI_POSITIONS},
    ),
    # LFM2 1.2B
    "lfm2": ("Lfm2ForCausalLM", _sizes(2048, 12288, 32, 8, "conv", "conv", _FULL, "conv")),
    # Qwen3.5 0.8B
    "qwen3.5": (
        "Qwen3_5ForConditionalGeneration",
        _sizes(1024, 3584, 8, 2, *[_LINEAR] * 3, _FULL)
        | {"head_dim": 256, "linear_num_value_heads": 16, "rope_parameters": _QWEN_POSITIONS},
    ),
    # gpt-oss 20B, with 8 of its 32 experts
    "gpt-oss": ("GptOssForCausalLM", _sizes(2880, 2880, 64, 8, _SLIDING, _FULL) | {"num_local_experts": 8}),
    # LFM2 8B-A1B
    "lfm2-moe": (
        "Lfm2MoeForCausalLM",
        _sizes(2048, 7168, 32, 8, "conv", _FULL, "conv") | {"num_dense_layers": 1},
    ),
    # Qwen3.5 35B-A3B, with 64 of its 256 experts
    "qwen3.5-moe": (
        "Qwen3_5MoeForConditionalGeneration",
        _sizes(2048, 512, 16, 2, _LINEAR, _FULL) | {"num_experts": 64, "rope_parameters": _QWEN_POSITIONS},
    ),
}
"""The class in transformers, and how the language model's config differs from the default."""
_NARROW = {
    **{"hidden_size": 512, "num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 96},
    **{"moe_intermediate_size": 64, "shared_expert_intermediate_size": 64},
    **{"linear_num_key_heads": 2, "linear_num_value_heads": 4},
    **{"sliding_window": 16, "original_max_position_embeddings": 64},
}
"""For tests. A model takes those that its config has."""


def _tokenizer() -> Any:
    """One token for each byte, and as many for pairs of bytes as fill the vocabulary."""
    alphabet = sorted(importlib.import_module("tokenizers").pre_tokenizers.ByteLevel.alphabet())
    tokens = [_END, *alphabet, *(first + second for first in alphabet for second in alphabet)]
    vocabulary = {token: number for number, token in enumerate(tokens[:VOCABULARY])}
    special = dict.fromkeys(("unk_token", "bos_token", "eos_token"), _END)
    return transformers.GPT2Tokenizer(vocabulary, [], chat_template=_CHAT, **special)


def _add_mxfp4(experts: Any) -> None:
    """For 4 bits, the builder reads gpt-oss's experts only in the form that they were published in."""
    for name in ("gate_up_proj", "down_proj"):
        count, depth, columns = getattr(experts, name).shape
        blocks = torch.randint(256, (count, columns, depth // 32, 16), dtype=torch.uint8)
        experts.register_buffer(f"{name}_blocks", blocks)
        experts.register_buffer(f"{name}_scales", torch.full_like(blocks[..., 0], 120))


def write_checkpoint(name: str, folder: Path, changes: dict[str, Any], *, is_narrow: bool) -> None:
    architecture, settings = DECODERS[name]
    kind = getattr(transformers, architecture)
    settings = settings | dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), 0)
    settings |= {"vocab_size": VOCABULARY, "max_position_embeddings": _CONTEXT, "tie_word_embeddings": False}
    language = kind.config_class.sub_configs.get("text_config")
    usual = (language or kind.config_class)()
    settings |= {
        key: size for key, size in _NARROW.items() if is_narrow and getattr(usual, key, None)
    } | changes
    if language:
        settings = {"text_config": settings, "vision_config": _SMALL_VISION}
    torch.manual_seed(0)
    model = kind(kind.config_class(**settings))
    for key, weight in model.state_dict().items():
        if weight.ndim == 1 or key.endswith("bias"):  # Gains and biases all start out equal.
            weight += 0.1 * torch.randn_like(weight)
    for layer in model.model.layers if model.config.model_type == "gpt_oss" else ():
        _add_mxfp4(layer.mlp.experts)
    model.save_pretrained(folder)
    _tokenizer().save_pretrained(folder)


def export(checkpoint: Path, precision: str, folder: Path) -> None:
    builder = importlib.import_module("onnxruntime_genai.models.builder")
    arguments = (None, str(checkpoint), str(folder), precision, "cpu", str(checkpoint / "cache"))
    options = builder.parse_extra_options(*arguments, ["hf_token=false"])
    config = options["hf_details"]["hf_config"]
    if config.model_type == "gemma3_text":  # The builder reads these where transformers 4 had them.
        config.rope_local_base_freq = config.rope_parameters[_SLIDING]["rope_theta"]
        config.rope_parameters = config.rope_parameters[_FULL]
    builder.create_model(*arguments, **options)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=DECODERS)
    parser.add_argument("--precision", nargs="+", choices=("int4", "fp32"), default=["int4"])
    parser.add_argument("--narrow", action="store_true", help="with small widths and windows")
    parser.add_argument("--config", type=json.loads, default={}, help="other settings, as a JSON object")
    parser.add_argument("-o", "--output", type=Path, default=Path("models"))
    arguments = parser.parse_args()
    for name in arguments.names:
        with tempfile.TemporaryDirectory() as checkpoint:
            write_checkpoint(name, Path(checkpoint), arguments.config, is_narrow=arguments.narrow)
            for precision in arguments.precision:
                export(Path(checkpoint), precision, arguments.output / f"{name}-{precision}")


if __name__ == "__main__":
    main()
