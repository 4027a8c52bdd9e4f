"""Programs that a node starts inside a job's walls, so that a person can work there or look in."""
