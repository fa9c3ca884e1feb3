"""What runs on a worker: one shard in, checked machine code out."""
