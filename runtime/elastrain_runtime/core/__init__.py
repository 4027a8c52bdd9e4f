"""Membership, the order of parts, the sum and checkpoints. Nothing here knows a framework."""
