"""Searching a release and the tail."""
