"""Puts the clusters in order, and writes them down as a plan."""
