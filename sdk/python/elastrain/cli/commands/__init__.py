"""The commands that need only a client."""
