"""The run directory: publishing checkpoints, choosing one, fencing and pruning."""
