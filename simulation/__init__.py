"""The real driver and agents without Ray, for tests and benchmarks."""
