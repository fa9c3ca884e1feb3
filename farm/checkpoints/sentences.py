"""The modules that sentence-transformers runs after a model, in one form whichever release saved them."""

from typing import Any, NamedTuple

EMBEDDING = "sentence_embedding"
_MODES = {
    "cls": "cls_token",
    "max": "max_tokens",
    "mean": "mean_tokens",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean": "weightedmean_tokens",
    "lasttoken": "lasttoken",
}
"""With the flag of each in an older config. Flagged modes are joined in this order."""


class SentenceModule(NamedTuple):
    kind: str
    folder: str
    functions: tuple[str, ...] = ()
    """A Pooling's modes, or a Dense's activation."""
    is_known: bool = True


def module_of(kind: str, folder: str, settings: dict[str, Any], *, is_first: bool) -> SentenceModule:
    ends = {settings.get(f"module_{end}_name") or EMBEDDING for end in ("input", "output")}
    is_plain = ends == {EMBEDDING} and not settings.get("use_residual") and is_first == (kind == "Pooling")
    if kind == "Pooling":
        flagged = [mode for mode, flag in _MODES.items() if settings.get(f"pooling_mode_{flag}")]
        wanted = settings.get("pooling_mode") or flagged or "mean"
        modes = (wanted,) if isinstance(wanted, str) else tuple(wanted)
        return SentenceModule(kind, folder, modes, is_plain and bool(settings) and _MODES.keys() >= {*modes})
    if kind == "Dense":
        package, _, name = settings.get("activation_function", "torch.nn.Tanh").rpartition(".")
        return SentenceModule(kind, folder, (name,), is_plain and package.startswith("torch.nn"))
    return SentenceModule(kind, folder, (), is_plain and kind == "Normalize")
