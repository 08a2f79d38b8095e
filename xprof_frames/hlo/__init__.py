"""Compiled programs: their instructions, shapes and costs."""
