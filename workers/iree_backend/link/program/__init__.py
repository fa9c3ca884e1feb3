"""What the driver writes around the pieces: their calls, control flow, guards, and the routines they share."""
