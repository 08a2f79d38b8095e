"""One file per question, each written once against `ops`."""
