"""Runs a batch: each job is read, planned, compiled, linked and written."""
