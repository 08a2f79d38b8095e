"""The ops of all backends, their totals, and their transfers."""
