"""From events to ops: one file per backend. Each backend's rules end here."""
