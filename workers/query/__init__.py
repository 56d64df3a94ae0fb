"""Answering searches and comparisons."""
