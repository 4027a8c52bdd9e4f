"""The part of the `elastrain` command that runs services, and so needs the full install."""
