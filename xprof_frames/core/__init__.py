"""Hosts and shards, their planes, events and stats, and how tables are declared."""
