"""Ops that make each element of their result from the elements at the same place.

Many are written twice: as a term, which joins the kernel before it and is computed in vectors of float32, and as a
formula, which takes every type on every target.
"""

from workers.iree_backend.ops.elementwise import activations, arithmetic, casts, logic, transcendental

ENTRIES = activations.ENTRIES | arithmetic.ENTRIES | casts.ENTRIES | logic.ENTRIES | transcendental.ENTRIES
