"""The gRPC API, generated from protos/ by `make protos`."""
