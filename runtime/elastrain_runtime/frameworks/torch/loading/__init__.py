"""A DataLoader's batches. Each has a random key of its own, so any process can make it, at any time."""
