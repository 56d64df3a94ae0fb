"""The commit log, and the leases that protect its files."""
