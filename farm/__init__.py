"""compile-farm."""
