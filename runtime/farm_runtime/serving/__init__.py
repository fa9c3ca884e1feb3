"""A session: it checks a call's inputs, chooses a variant and runs its steps."""
