"""The features of CPUs, as sessions and linked modules both test for them."""
