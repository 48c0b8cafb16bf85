"""Tests that need requirements-hf.txt."""
