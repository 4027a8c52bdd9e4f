"""The ways in which long vectors get from one worker to another. They only copy, and never add."""
