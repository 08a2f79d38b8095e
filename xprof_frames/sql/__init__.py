"""SQL over the tables and answers."""
