"""The messages between agents."""
