"""A job's variants: which of them share a plan, and what the report says of each."""
