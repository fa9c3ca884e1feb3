"""Many architectures, each built with no flags and timed beside its peers, to find the ones that go badly."""
