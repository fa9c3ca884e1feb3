"""Gets right code for each shard, from the cache or from the workers."""
