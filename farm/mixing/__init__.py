"""`precision=auto`: finds the fastest mix of precisions that keeps a job's accuracy gates."""
