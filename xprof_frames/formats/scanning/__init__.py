"""The fast reader, which drives the C scanner."""
