"""Buffers, peaks and the allocator's record."""
