"""gRPC plumbing that clients, services and workers share."""
