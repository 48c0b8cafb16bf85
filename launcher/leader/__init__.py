"""What only the leader does: it starts attempts, follows the ranks, and decides on restarts."""
