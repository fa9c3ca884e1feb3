"""What the driver and a worker send each other."""
