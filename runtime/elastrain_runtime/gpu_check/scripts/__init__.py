"""Ordinary training scripts, for the checks to run as jobs."""
