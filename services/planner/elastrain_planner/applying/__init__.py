"""Carrying a plan out on leased VMs."""
