"""Planning, building and searching the index. The only FAISS importer."""
