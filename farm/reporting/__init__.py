"""A build's report: its fields, its pages, and the explanations drawn from it."""
