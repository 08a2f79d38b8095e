"""Steps, overlap, clocks and compilations."""
