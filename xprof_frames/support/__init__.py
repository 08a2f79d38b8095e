"""Helpers and constants that need no profile."""
