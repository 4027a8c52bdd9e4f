"""`make gpu-check`: all that needs a GPU, with no cluster and nothing to install."""
