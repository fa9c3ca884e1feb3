"""Exports a decoder through onnxruntime-genai's builder, which gives it a cache, and reads a text with the result."""

import importlib
import json
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import transformers

from farm.checkpoints.graph import DecoderWeights
from farm.model.unsaved import MODEL_FILE
from farm_runtime.engines.reference import Reference

_SETTINGS = "genai_config"
"""In the model's metadata: the sizes that a caller needs for the cache."""
_SLIDING, _FULL = "sliding_attention", "full_attention"


def build_decoder(checkpoint: Path, weights: DecoderWeights, folder: Path, *, trust_code: bool) -> ir.Model:
    """Its tensors stay in `folder`."""
    builder = importlib.import_module("onnxruntime_genai.models.builder")
    source = _with_plain_tokenizer(checkpoint, folder / "source")
    precision = "fp32" if weights == "float32" else weights
    arguments = (None, str(source), str(folder), precision, "cpu", str(folder / "cache"))
    flags = ["hf_token=false", f"hf_remote={trust_code}", "exclude_embeds=false", "exclude_mtp=true"]
    try:
        builder.create_model(*arguments, **builder.parse_extra_options(*arguments, flags))
    except NotImplementedError as error:
        raise NotImplementedError(str(error).replace(f"The {source} model", "this architecture")) from None
    except KeyError:
        # Some of its models look for each kind of layer's rotary settings where transformers 4 had them.
        options = builder.parse_extra_options(*arguments, flags)
        config = options["hf_details"]["hf_config"].get_text_config()
        if _SLIDING not in (by_layer := getattr(config, "rope_parameters", None) or {}):
            raise
        config.rope_local_base_freq, config.rope_parameters = (
            by_layer[_SLIDING]["rope_theta"],
            by_layer[_FULL],
        )
        builder.create_model(*arguments, **options)
    model, written = ir.load(folder / MODEL_FILE), json.loads((folder / f"{_SETTINGS}.json").read_bytes())
    settings = {key: written["model"][key] for key in ("context_length", "decoder")}
    model.metadata_props[_SETTINGS] = json.dumps({"model": settings})
    return model


def _with_plain_tokenizer(checkpoint: Path, folder: Path) -> Path:
    """The builder must have one, though it decides nothing in the graph."""
    folder.mkdir(parents=True)
    transformers.GPT2Tokenizer().save_pretrained(folder)
    for file in checkpoint.iterdir():
        if file.name == "config.json" or file.suffix == ".py" or ".safetensors" in file.name:
            (folder / file.name).symlink_to(file)
    return folder


def logits_of(session: Reference, model: ir.Model, ids: Any) -> Any:
    """The last token is read in a call of its own, through the cache."""
    decoder = json.loads(model.metadata_props[_SETTINGS])["model"]["decoder"]
    window = decoder.get("sliding_window", {})
    room = window.get("window_size", 0) + window.get("cache_slack", 0) + ids.shape[1]
    sizes = {"batch_size": len(ids), "kv_cache_dim": decoder["head_size"], "past_sliding_length": room}
    ports = {str(value.name): value for value in model.graph.inputs}
    states = {
        name: np.zeros(
            [n if isinstance(n, int) else sizes.get(str(n), 0) for n in port.shape or ()], np.float32
        )
        for name, port in ports.items()
        if name.startswith("past")
    }
    logits = []
    for start, end in ((0, ids.shape[1] - 1), (ids.shape[1] - 1, ids.shape[1])):
        feeds = {"input_ids": ids[:, start:end], "attention_mask": np.ones_like(ids[:, :end])}
        if positions := ports.get("position_ids"):
            planes = tuple(positions.shape or ())[:-2]
            feeds["position_ids"] = np.tile(np.arange(start, end), (*planes, len(ids), 1))  # type: ignore[arg-type]
        results = dict(zip(session.output_names, session.run(feeds | states), strict=True))
        states = {name: results[f"present.{name.partition('.')[2]}"] for name in states}
        logits.append(results["logits"])
    return np.concatenate(logits, axis=1)
