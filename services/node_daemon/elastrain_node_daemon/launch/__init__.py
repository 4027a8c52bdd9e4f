"""What a worker starts with: its command, its variables and its ports."""
