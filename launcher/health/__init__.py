"""The checks of a node's health, which it runs on itself when the leader asks."""
