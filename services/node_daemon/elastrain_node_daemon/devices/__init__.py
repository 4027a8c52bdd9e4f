"""This machine's GPUs or slots: finding them, measuring them and holding jobs to their grants."""
