"""What a shard's graph says of the inputs that are valid for it, that tell, and that can be afforded."""
