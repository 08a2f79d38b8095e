"""Which step each program run and each event belongs to."""
