"""Every case of the sweep. Types are tried blindly: a case that onnxruntime does not run is left out later."""

from tests.sweep.cases import (
    elementwise,
    from_data,
    layout,
    packed,
    products,
    quantised,
    reductions,
    signals,
    states,
    transformers,
    windows,
)


def all_cases():
    families = (
        elementwise,
        from_data,
        layout,
        packed,
        products,
        quantised,
        reductions,
        signals,
        states,
        transformers,
        windows,
    )
    return [case for family in families for case in family.cases()]
