"""Gets tasks to Ray's workers, in the order that the scheduler chooses."""
