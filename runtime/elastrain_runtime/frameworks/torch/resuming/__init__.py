"""What a checkpoint keeps of a PyTorch script."""
