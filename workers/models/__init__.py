"""The pack that belongs to a gallery: finding it, loading it and changing it."""
