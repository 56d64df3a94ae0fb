"""Where photos and labels come from: listings, differences and events."""
