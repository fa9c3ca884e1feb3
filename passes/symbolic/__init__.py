"""Expressions of sizes, and what can be known of a value in terms of them."""
