"""The gRPC services. Each checks the caller, runs one transaction and renders the result."""
