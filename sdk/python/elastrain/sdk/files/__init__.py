"""A user's own files: what is uploaded, and how a download spares what is there."""
