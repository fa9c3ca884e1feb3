"""Makes one module of many compiled shards.

A worker turns each shard's code into a `piece`, and the driver joins the pieces into a `program`.
"""
