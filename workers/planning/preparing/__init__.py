"""Binds a variant's dims and pins, and folds what they decide."""
