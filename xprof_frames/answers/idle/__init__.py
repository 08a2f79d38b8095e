"""When and why devices were idle."""
