"""What compiled code takes for granted about its inputs, and so must be guarded."""
