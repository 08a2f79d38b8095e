"""Each device's time: its states, its steps and what the trace lost."""
