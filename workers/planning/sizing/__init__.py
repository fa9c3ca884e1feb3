"""Works on a finished plan, with no graph: its memory, and its form at given sizes."""
