"""Finding, opening, decoding and writing files. Knows the formats, and not what ops are."""
