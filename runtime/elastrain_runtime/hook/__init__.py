"""The folder that a daemon puts first on a live job's PYTHONPATH."""
