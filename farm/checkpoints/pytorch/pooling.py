"""What sentence-transformers does to a model's tokens to get a sentence's embedding."""

from collections.abc import Callable
from typing import Any

import torch
from safetensors.torch import load_file

from farm.checkpoints.checkpoint import WEIGHTS, Checkpoint
from farm.model.hub import CONFIG
from farm_runtime.errors import UsageError

_LEAST_TOTAL = 1e-9


def _mean(tokens: Any, weights: Any, power: float = 1) -> Any:
    total = weights.sum(1).clamp(min=_LEAST_TOTAL)
    return (tokens * weights).sum(1) / (total if power == 1 else total**power)


def _positions(mask: Any) -> Any:
    return mask * torch.arange(1, mask.shape[1] + 1)[:, None]


def _last(tokens: Any, mask: Any) -> Any:
    """Padding may be on either side."""
    return (tokens * mask * (_positions(mask) == _positions(mask).amax(1, keepdim=True))).sum(1)


_MODES: dict[tuple[str, str], Callable[[Any, Any], Any]] = {
    ("cls", "cls_token"): lambda tokens, _: tokens[:, 0],
    ("max", "max_tokens"): lambda tokens, mask: tokens.masked_fill(mask == 0, -1e9).amax(1),
    ("mean", "mean_tokens"): _mean,
    ("mean_sqrt_len_tokens",) * 2: lambda tokens, mask: _mean(tokens, mask, 0.5),
    ("weightedmean", "weightedmean_tokens"): lambda tokens, mask: _mean(tokens, _positions(mask)),
    ("lasttoken",) * 2: _last,
}
"""By a mode's name, and that of its flag in an older config. Flagged modes are joined in this order."""


class Pooling(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, settings: dict[str, Any]) -> None:
        super().__init__()
        flagged = [mode for mode, flag in _MODES if settings.get(f"pooling_mode_{flag}")]
        wanted = settings.get("pooling_mode") or flagged or "mean"
        known = {mode: pool for (mode, _), pool in _MODES.items()}
        self._pools = [known[mode] for mode in ([wanted] if isinstance(wanted, str) else wanted)]

    def forward(self, tokens: Any, mask: Any) -> Any:
        pooled = [pool(tokens, mask[..., None].to(tokens.dtype)) for pool in self._pools]
        return torch.cat(pooled, 1) if pooled[1:] else pooled[0]


class Dense(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, settings: dict[str, Any]) -> None:
        super().__init__()
        self.linear = torch.nn.Linear(settings["in_features"], settings["out_features"], settings["bias"])
        # sentence-transformers would import whatever this names.
        name = settings["activation_function"].rpartition(".")[2]
        self.activation = (
            torch.nn.Identity() if name == "Identity" else getattr(torch.nn.modules.activation, name)()
        )

    def forward(self, embedding: Any) -> Any:
        return self.activation(self.linear(embedding))


class Normalize(torch.nn.Module):  # type: ignore[misc]
    def forward(self, embedding: Any) -> Any:
        return torch.nn.functional.normalize(embedding, dim=1)


def sentence_modules(checkpoint: Checkpoint) -> Any:
    """Empty, or a `Pooling` and what follows it."""
    modules = torch.nn.Sequential()
    for kind, folder in checkpoint.modules:
        settings = checkpoint.settings(f"{folder}/{CONFIG}")
        if kind == "Pooling" and not modules and settings:
            modules.append(Pooling(settings))
        elif kind == "Dense" and modules:
            modules.append(Dense(settings))
            modules[-1].load_state_dict(load_file(checkpoint.source.data_file(f"{folder}/{WEIGHTS}")))
        elif kind == "Normalize" and modules:
            modules.append(Normalize())
        else:
            raise UsageError(
                f'its sentence-transformers module "{kind}" in {folder}/ cannot be exported. The farm knows a'
                " Pooling with its config, followed by any of Dense and Normalize; export it yourself"
            )
    return modules
