"""What each host did, and which of its calls started which program run."""
