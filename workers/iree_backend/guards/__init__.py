"""The code that refuses a call which the model cannot take.

Sizes that the inputs' dims decide are tested once, by the `gate` of the module. Each shard tests the sizes that data
decide, and all of its indices.
"""
