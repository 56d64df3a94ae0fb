"""Planning, training, filling and tuning a release of the index."""
