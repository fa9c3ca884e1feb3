"""Runs the index guards of bundles of formats 1 and 2. A later module tests its own indices, and needs none of this."""
