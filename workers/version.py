"""The version that a driver and its workers must share."""

__version__ = "0.1.0"
