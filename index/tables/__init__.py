"""Parquet tables: reading a snapshot, editing it in a job, and merging its files."""
