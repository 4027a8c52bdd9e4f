"""The loops that a PyTorch script trains in: a trainer's, or its own."""
