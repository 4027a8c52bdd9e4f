"""What `doctor` finds out about a machine that runs jobs."""
