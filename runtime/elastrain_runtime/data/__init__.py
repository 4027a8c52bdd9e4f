"""Gets batches made ahead of time, by the chief and by other workers. It knows no framework."""
