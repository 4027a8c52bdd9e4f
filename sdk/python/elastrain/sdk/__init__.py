"""The Python SDK. Its public names are those of `elastrain.__all__`."""
