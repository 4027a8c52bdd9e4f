"""The scripts that `doctor --gpu` runs as jobs."""
