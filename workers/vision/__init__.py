"""Decoding, detection, alignment, quality and embedding. Needs neither the store nor Ray."""
