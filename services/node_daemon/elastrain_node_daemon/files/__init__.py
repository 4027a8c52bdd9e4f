"""A worker's files and log, on their way from and to the job manager."""
