"""The traits that an op may have. A set such as "the elementwise ops" is `ops_with(Trait.ELEMENTWISE)`."""

from enum import Flag, auto


class Trait(Flag):
    # What it computes.
    ELEMENTWISE = auto()
    """Each element of its result comes from the elements at the same place."""
    BROADCASTS = auto()
    """Its operands broadcast against each other."""
    COMPARES = auto()
    """It compares two operands."""
    BOUNDS = auto()
    """It holds one operand within the others."""
    REDUCES = auto()
    """It reduces the axes that it is given, and may keep them as dims of 1."""
    SUMMARISES = auto()
    """Its result is a mean or an extreme, and so near a number if all of its operand is."""
    CONTRACTION = auto()
    """It sums products: a product of matrices, or a convolution."""
    PROJECTS = auto()
    """It multiplies the rows of its first operand by its second, which `precision=int8` may narrow."""
    CONVOLVES = auto()
    """Its products are those of a window that slides."""
    ATTENDS = auto()
    """It holds a score for each query and key."""
    CACHES = auto()
    """Its further results are a cache for the next call."""
    ROUTES = auto()
    """Its second operand holds scores, and the highest of them choose the weights that a row meets."""
    CONTROL = auto()
    """It runs bodies."""
    RANDOM = auto()
    """Two runs may differ."""
    QUANTISED = auto()
    """Its scalar operands are scales and zero points."""
    QUANTISES = auto()
    """It rounds floats to stored integers."""

    # How it moves elements.
    CHOOSES = auto()
    """Each element of its result is one of its data, or 0."""
    PICKS = auto()
    """It copies elements of its data, whatever their values. The data are the first operand, or all of a Concat's."""
    LAYOUT = auto()
    """Its result has all the elements of its first operand, and no others."""
    KEEPS_ORDER = auto()
    """It only repeats, regroups or converts elements. With the same shape and type, it changes nothing."""

    # What it has to do with sizes.
    MEASURES = auto()
    """It reads only its operand's shape."""
    FILLS = auto()
    """It turns a shape into a tensor of that size."""
    SHAPE_ARITHMETIC = auto()
    """Exporters compute shapes from other shapes with it."""
    SIZED = auto()
    """It takes sizes as operands, so the analysis follows the integers that reach it."""
    SIZED_BEFOREHAND = auto()
    """A compiler must know those sizes, so the analysis follows them through floats too."""
    RESIZES = auto()
    """It scales dims by floats, which are no weights."""

    # How it rounds.
    EXACT = auto()
    """All right code gives the same floats."""
    ROUNDS_ONCE = auto()
    """Its result is within one unit in the last place."""
    AMPLIFIES = auto()
    """It rounds early, and then amplifies that error."""
    WIDE_INTEGERS = auto()
    """It is exact for integers of any size."""
    SMALL_RESULT = auto()
    """Its result is small, whatever its operands are."""

    # How it is run.
    FUSIBLE = auto()
    """A compiler fuses it into the kernel before it: a bias, a scale, an activation."""
    PASSES_FLOAT16 = auto()
    """Where float16 is computed in float32, it needs float32 only to pass it on."""
    READS_TYPE = auto()
    """Its operands cannot be widened from float16 to float32, or need not be."""
    TAKES_FLOAT32 = auto()
    """One of onnxruntime's own ops, which takes float32 wherever it takes float16."""
    TAKES_BFLOAT16 = auto()
    """onnxruntime runs it on bfloat16."""
    ANY_OPSET = auto()
    """onnxruntime takes it in the standard domain at any opset."""


T = Trait
NO_TRAITS = Trait(0)

IMPLIED = {
    T.COMPARES: T.BROADCASTS | T.SMALL_RESULT,
    T.BROADCASTS: T.ELEMENTWISE,
    T.CONVOLVES: T.CONTRACTION,
    T.ATTENDS: T.CACHES,
    T.LAYOUT: T.PICKS,
    T.PICKS: T.CHOOSES | T.PASSES_FLOAT16 | T.WIDE_INTEGERS,
    T.CHOOSES: T.EXACT,
    T.MEASURES: T.READS_TYPE | T.SMALL_RESULT,
    T.RESIZES: T.SIZED_BEFOREHAND,
    T.SIZED_BEFOREHAND: T.SIZED,
}
"""What a record need not say again. Each trait comes before those that it implies."""


def with_implied(traits: Trait) -> Trait:
    for trait, implied in IMPLIED.items():
        if trait in traits:
            traits |= implied
    return traits
