"""The work that a driver can ask for."""
