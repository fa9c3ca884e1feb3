"""Runs a compile-farm bundle."""
