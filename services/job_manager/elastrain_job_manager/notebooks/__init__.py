"""The web server through which browsers reach notebooks."""
