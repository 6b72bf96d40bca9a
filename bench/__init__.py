"""Benchmarks and reports. Run them from the repository root."""
