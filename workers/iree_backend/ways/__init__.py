"""The ways in which an op can be compiled, and what each is given to work with. The ops themselves are in `ops`.

Start with `entry`, which has the protocol, and `site`, which has the view of a node.
"""
