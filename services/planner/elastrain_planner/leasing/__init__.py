"""Leasing VMs as a search problem."""
