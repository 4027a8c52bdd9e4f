"""A TensorBoard on this machine, kept up to date with jobs on the cluster."""
