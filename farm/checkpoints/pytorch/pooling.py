"""What sentence-transformers does to a model's tokens to get a sentence's embedding."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from safetensors.torch import load_file

from farm.checkpoints.checkpoint import WEIGHTS, Checkpoint

_LEAST_TOTAL = 1e-9


def _mean(tokens: Any, weights: Any, root: Callable[[Any], Any] = lambda total: total) -> Any:
    return (tokens * weights).sum(1) / root(weights.sum(1).clamp(min=_LEAST_TOTAL))


def _places(mask: Any) -> Any:
    """They count from the first real token, since padding may be on either side."""
    return mask.cumsum(1) * mask


_MODES: dict[str, Callable[[Any, Any], Any]] = {
    "cls": lambda tokens, mask: (tokens * (_places(mask) == 1)).sum(1),
    "max": lambda tokens, mask: tokens.masked_fill(mask == 0, -torch.inf).amax(1),
    "mean": _mean,
    "mean_sqrt_len_tokens": lambda tokens, mask: _mean(tokens, mask, torch.sqrt),
    "weightedmean": lambda tokens, mask: _mean(tokens, _places(mask)),
    "lasttoken": lambda tokens, mask: (tokens * (mask * (_places(mask) == mask.sum(1, keepdim=True)))).sum(1),
}


class Pooling(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, modes: Sequence[str]) -> None:
        super().__init__()
        self._modes = modes

    def forward(self, tokens: Any, mask: Any) -> Any:
        pooled = [_MODES[mode](tokens, mask[..., None].to(tokens.dtype)) for mode in self._modes]
        return torch.cat(pooled, 1) if pooled[1:] else pooled[0]


class Normalize(torch.nn.Module):  # type: ignore[misc]
    def forward(self, embedding: Any) -> Any:
        return torch.nn.functional.normalize(embedding, dim=1)


def sentence_modules(checkpoint: Checkpoint) -> Any:
    """Empty, or a `Pooling` and what follows it."""
    modules = torch.nn.Sequential()
    for kind, folder, functions, _ in checkpoint.pooling:
        if kind == "Dense":
            saved = load_file(checkpoint.source.data_file(f"{folder}/{WEIGHTS}"))
            linear = torch.nn.Linear(*reversed(saved["linear.weight"].shape), bias="linear.bias" in saved)
            linear.load_state_dict({name.removeprefix("linear."): each for name, each in saved.items()})
            modules.extend([linear, getattr(torch.nn, functions[0])()])
        else:
            modules.append(Pooling(functions) if kind == "Pooling" else Normalize())
    return modules
