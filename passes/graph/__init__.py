"""What every pass needs to know of a graph: its edges, its families of ops, and whether it is valid."""
