"""Well-known mistakes, as they show in a program's opcodes, shapes and edges."""
