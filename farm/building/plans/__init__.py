"""Gets one plan: from the cache, or from a planner, for which it has the shards compiled."""
