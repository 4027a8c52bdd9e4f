"""A job's processes, and what keeps them from other users'."""
