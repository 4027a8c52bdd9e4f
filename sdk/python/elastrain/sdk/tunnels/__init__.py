"""The caller's end of the ways into a running job."""
