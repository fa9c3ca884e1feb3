"""What the planner is given, what it asks for in turn, and how it fails."""
