"""Keeping a gallery true: labels, deletions, erasure, duplicates, compaction and checks."""
