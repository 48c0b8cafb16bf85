"""The template, and the bootstrap that runs a script in a worker."""
