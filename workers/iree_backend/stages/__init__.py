"""The stages of `lower`, and the refusal that comes before it. They know no op: they ask each node's entry."""
