"""Measuring how well a pack recognises people, and training better ones."""
