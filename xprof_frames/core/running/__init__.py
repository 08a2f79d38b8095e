"""How answers are declared and run, here or on workers."""
