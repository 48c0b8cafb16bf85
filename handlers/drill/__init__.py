"""A worker's part in `safelaunch drill`."""
