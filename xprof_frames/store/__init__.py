"""Profiles as a folder of Parquet files. docs/store.md specifies the format."""
