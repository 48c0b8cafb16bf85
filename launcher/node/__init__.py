"""What every node does for its own workers, whether it leads or follows."""
