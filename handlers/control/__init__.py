"""A worker's dealings with its agent."""
