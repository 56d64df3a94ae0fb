"""Bytes under names: a folder, an S3 prefix, and the local cache of large files."""
