"""MLIR's contexts, as the farm's short steps want them."""

from iree.compiler import ir as mlir
from iree.compiler._mlir_libs import _mlir


def new_context(*dialects: str) -> mlir.Context:
    """On one thread. Parsing and passes load the further dialects that they need.

    By default a context loads every dialect, and each canonicalisation then collects the patterns of them all.
    """
    # The farm reads operations generically. Importing a dialect's classes would take longer than the step itself.
    _mlir.globals.dialect_search_modules = []
    context = mlir.Context(load_on_create_dialects=list(dialects))
    context.enable_multithreading(False)
    return context
