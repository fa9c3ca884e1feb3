"""The code with which a shard refuses a call that the model cannot take.

It tests the sizes that data decide, and all of its indices. Sizes that the inputs' dims decide are tested once for the
whole module, by `link.program.gate`.
"""
