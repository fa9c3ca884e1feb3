"""Calls of a model, as its tokenizer or processor makes them. A size in which they differ is dynamic."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import transformers

from farm.checkpoints.checkpoint import PROCESSORS, TOKENIZER, Checkpoint
from farm.checkpoints.pytorch.network import Network
from farm_runtime.errors import UsageError

Inputs = dict[str, Any]

_CALLS = 3
# The first call is traced, so its sizes differ from each other and from 1.
_BATCHES, _WORDS, _SECONDS = (2, 1, 3), (9, 1, 150), (1.3, 0.7, 2.1)
_PICTURES, _USUAL_SIDE = ((300, 420), (256, 256), (390, 270)), 224
_TEXT = "the quick brown fox jumps over a lazy dog and then runs far away into some old green wood"
_DIMS = {"pixel": ("height", "width"), "decoder": ("decoder_sequence_length",)}
"""By the first word of an input's name."""


def examples_for(network: Network, checkpoint: Checkpoint, *, trust_code: bool) -> list[Inputs]:
    files, folder, config = checkpoint.source.files, checkpoint.source.path.parent, network.config

    def loaded(kind: Any, *marks: str) -> Any:
        is_saved = any(mark in files for mark in marks)
        return kind.from_pretrained(folder, trust_remote_code=trust_code) if is_saved else None

    makers: list[Callable[[int], Inputs]] = []
    # The builder leaves out the parts through which a decoder sees and hears.
    arguments = {"input_ids"} if network.is_decoder else {*network.arguments}
    if {"input_values", "input_features"} & arguments:
        extractor = loaded(transformers.AutoFeatureExtractor, *PROCESSORS) or _usual_extractor(config)
        makers.append(lambda call: _sounds(extractor, call))
    if "pixel_values" in arguments:
        processor = loaded(transformers.AutoImageProcessor, *PROCESSORS)
        makers.append(lambda call: _pictures(processor, config, call))
    if "input_ids" in arguments:
        tokenizer, batches = loaded(transformers.AutoTokenizer, TOKENIZER), _BATCHES
        if makers and not network.model.can_generate():  # Any number of texts is compared with the pictures.
            batches = (3, 2, 1)
        makers.append(lambda call: _texts(tokenizer, network, batches[call], _WORDS[call]))
    if not makers:
        raise UsageError(
            f"{type(network.model).__name__} takes no text, picture or sound; export it yourself with"
            " `torch.onnx.export`, and build that file"
        )
    if "decoder_input_ids" in arguments and (
        network.model.can_generate() or network.model.base_model is network.model
    ):
        makers.append(lambda call: {"decoder_input_ids": _ids(config, _BATCHES[call], (5, 1, 7)[call])})
    torch.manual_seed(0)
    return [{name: each for make in makers for name, each in make(call).items()} for call in range(_CALLS)]


def dynamic_dims(examples: Sequence[Inputs]) -> dict[str, dict[int, str]]:
    """By input and axis. Sizes that are equal in every call have one name."""
    names: dict[tuple[int, ...], str] = {}
    dims: dict[str, dict[int, str]] = {name: {} for name in examples[0]}
    for name in dims:
        shapes = [each[name].shape for each in examples]
        inner = iter(_DIMS.get(name.partition("_")[0], ("sequence_length",)))
        for axis, sizes in enumerate(zip(*shapes, strict=True)):
            if len(set(sizes)) > 1:
                usual = next(inner, f"size_{axis}") if axis else "batch_size"
                dims[name][axis] = names.setdefault(
                    sizes, f"{name}_{usual}" if usual in names.values() else usual
                )
    return dims


def _texts(tokenizer: Any, network: Network, batch: int, words: int) -> Inputs:
    """Each item is shorter than the one before. Without padding, transformers would trace no mask."""
    config = network.config.get_text_config()
    positions = getattr(config, "max_position_embeddings", None) or -1
    length = min(words + 2, positions - 2) if positions > 0 else words + 2
    lengths = torch.tensor([max(length - 3 * item, 2) for item in range(batch)])
    mask = (torch.arange(length) < lengths[:, None]).long()
    ids = _ids(config, batch, length)
    if (end := getattr(config, "eos_token_id", None)) in range(
        config.vocab_size
    ):  # Some heads read that token.
        ids[range(batch), lengths - 1] = end
    for item, own in enumerate(lengths.tolist() if tokenizer else ()):
        text = " ".join(np.resize(_TEXT.split()[item:], own))
        tokens = tokenizer(text, truncation=True, max_length=own)["input_ids"]
        if len(tokens) == own and max(tokens) < config.vocab_size:
            ids[item, :own] = torch.tensor(tokens)
    ids[mask == 0] = max(getattr(config, "pad_token_id", None) or 0, 0)
    kinds = getattr(config, "type_vocab_size", None) or 0
    usual = {"input_ids": ids, "token_type_ids": (torch.arange(length) > length // 2) * mask * (kinds > 1)}
    usual["attention_mask"] = mask
    has_kinds = kinds > 1 and "token_type_ids" in network.arguments
    names = tokenizer.model_input_names if tokenizer else [n for n in usual if has_kinds or "type" not in n]
    return {name: each for name, each in usual.items() if name in names}


def _ids(config: Any, batch: int, length: int) -> Any:
    vocabulary = config.get_text_config().vocab_size
    return torch.randint(vocabulary // 4, vocabulary // 2 + 1, (batch, length))


def _pictures(processor: Any, config: Any, call: int) -> Inputs:
    if processor:
        pictures = torch.randint(256, (_BATCHES[call], *_PICTURES[call], 3), dtype=torch.uint8)
        return _tensors(processor(images=list(pictures.numpy()), return_tensors="pt"))
    config = getattr(config, "vision_config", config)
    of_timm = (getattr(config, "pretrained_cfg", None) or {}).get("input_size", ())[1:]
    sides = np.broadcast_to(of_timm or getattr(config, "image_size", None) or _USUAL_SIDE, 2)
    return {"pixel_values": torch.randn(_BATCHES[call], getattr(config, "num_channels", 3), *sides)}


def _usual_extractor(config: Any) -> Any:
    bins = getattr(config, "num_mel_bins", None)
    sizes = {"num_mel_bins": bins, "feature_size": bins, "max_length": getattr(config, "max_length", None)}
    known = transformers.FEATURE_EXTRACTOR_MAPPING
    kind = known.get(type(config), transformers.Wav2Vec2FeatureExtractor)
    return kind(**{name: size for name, size in sizes.items() if size})


def _sounds(extractor: Any, call: int) -> Inputs:
    rate = extractor.sampling_rate
    sounds = list(0.1 * torch.randn(_BATCHES[call], int(rate * _SECONDS[call])).numpy())
    inputs = _tensors(extractor(sounds, sampling_rate=rate, return_tensors="pt"))
    if (mask := inputs.get("attention_mask")) is not None:
        mask[1:, -mask.shape[1] // 4 :] = 0
    return inputs


def _tensors(batch: Any) -> Inputs:
    return {name: each for name, each in batch.items() if torch.is_tensor(each)}
