"""Turning changes at a source into ingests, with nobody running a command."""
