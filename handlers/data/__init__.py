"""The place in the data."""
