"""Every case of the sweep. Types are tried blindly: a case that onnxruntime does not run is left out later."""

from tests.sweep.cases import elementwise, layout, products, quantised, reductions, windows


def all_cases():
    families = (elementwise, layout, products, quantised, reductions, windows)
    return [case for family in families for case in family.cases()]
