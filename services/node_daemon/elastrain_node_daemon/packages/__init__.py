"""Installing a job's `requirements`."""
