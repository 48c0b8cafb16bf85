"""Catching what goes wrong in a worker."""
