"""The `facedex` command."""
