"""The IREE back end. All knowledge of IREE's insides is in this package."""
