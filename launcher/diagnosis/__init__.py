"""Who failed, and why. The leader decides; every node gets the report."""
