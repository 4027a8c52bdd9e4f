"""Elastrain."""
