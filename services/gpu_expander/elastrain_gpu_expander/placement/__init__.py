"""Which nodes and devices each job gets."""
