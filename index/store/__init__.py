"""Objects, the commit log, Parquet tables and photo sources."""
