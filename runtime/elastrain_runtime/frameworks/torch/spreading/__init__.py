"""Spreads a call of a module over the workers, by rows. To the script it is still one call."""
