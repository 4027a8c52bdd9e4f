"""How many devices each user and each job should have. Nodes play no part yet."""
