"""Ops that make each element of their result from the elements at the same place."""

from passes.ops.elementwise import activations, operators

RECORDS = (*activations.RECORDS, *operators.RECORDS)
