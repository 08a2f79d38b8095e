"""The events, planes, lines and stats as they were recorded."""
