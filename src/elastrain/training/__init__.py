"""What runs inside a worker in place of Keras's `fit`. docs/training.md says how it stays exact."""
