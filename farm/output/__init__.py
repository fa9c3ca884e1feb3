"""Writes files for the user: the output folder, a bundle's weights, reports and exports."""
