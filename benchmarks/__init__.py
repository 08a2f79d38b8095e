"""Our speed and memory, beside the peers'. docs/benchmarks.md has the method and the figures."""
