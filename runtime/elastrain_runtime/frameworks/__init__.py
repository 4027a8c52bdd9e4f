"""One back end for each framework."""
