"""Grouping faces into people, and listing people and their photos."""
