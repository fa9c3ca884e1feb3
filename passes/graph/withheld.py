"""Tensors whose elements the passes should do without, so that their work holds for any values."""


class Withheld:
    """Marks a tensor that may be a weight. Reading it is allowed, and its owner takes note."""

    __slots__ = ()

    def likeness(self) -> int:
        """Equal for two scalars if and only if their values are. Whoever acts on the value itself reads it."""
        raise NotImplementedError
