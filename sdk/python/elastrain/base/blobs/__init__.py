"""Folders as lists of entries, whose contents travel as blobs named by their SHA-256."""
