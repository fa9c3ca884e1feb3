"""The exporter's process. Nothing else in the farm imports this package, or torch."""
