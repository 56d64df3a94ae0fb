"""Cleanup's steps, and check."""
