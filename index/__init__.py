"""The gallery: its storage and its search index."""
