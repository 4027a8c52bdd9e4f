"""The node daemon: makes its machine match its assignments."""
