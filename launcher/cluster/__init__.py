"""How the agents of several nodes find each other, agree on a leader, and replace it."""
