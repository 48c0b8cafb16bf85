"""What `scripts/gpu-check` runs. The driver imports only the standard library: all the rest is in its jobs."""
