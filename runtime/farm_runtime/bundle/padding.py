"""Where a padded batch has its rows and its tokens."""

from farm_runtime.records import Record


class Axes(Record):
    """Those of one input or output that run along the mask's two."""

    batch: int | None
    tokens: tuple[int, ...]


class Padding(Record):
    """The program itself puts zeros at padded positions. This lets a session leave the padding out."""

    mask: str
    """The input, of rows by tokens, whose zeros mark padding."""
    inputs: dict[str, Axes]
    outputs: dict[str, Axes]
    trims: bool
    """The code takes fewer tokens than a call has, even if the variant has a fixed length."""
    splits: bool
    """It takes fewer rows, and every output has one result for each."""
