"""Measuring how well a pack recognises people."""
