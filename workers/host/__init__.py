"""A worker's use of its machine: child processes, their limits, and the user's folders."""
