"""Collectives, copies and offloads, and who waits for whom."""
