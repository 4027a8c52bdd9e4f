"""GAACOA and its baselines, for any problem."""
