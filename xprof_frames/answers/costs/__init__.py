"""What ops cost, in time, FLOPs and bytes."""
