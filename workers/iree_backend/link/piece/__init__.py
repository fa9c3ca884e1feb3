"""What a worker does to the code of one shard, so that it can be linked."""
