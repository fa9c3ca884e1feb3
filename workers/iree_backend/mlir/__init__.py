"""Writes MLIR. Python's operators make operations, and its `with` and `for` make loops and branches.

    block = Block()
    with block.loop(rows) as row, block.when(row > 0):
        (sums + row).store((sums + row).load() * 2)

Read `listing` (lines and names), `value` (operators) and `block` (loops and branches) first. All else is built on them.
"""
