"""The back end for PyTorch. The script's own loop runs on the chief, and the model's work is spread."""
