"""What an actor does with a batch of photos, and committing its result."""
