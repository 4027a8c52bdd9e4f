"""Taking devices or memory from one job for another."""
