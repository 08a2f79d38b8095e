"""A model of what waits for what, for the critical path and for predictions."""
