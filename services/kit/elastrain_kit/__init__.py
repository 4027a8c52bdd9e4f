"""What several services need, and no client does."""
