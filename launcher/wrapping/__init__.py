"""`safelaunch exec`: runs a command with safelaunch wherever it would have used torchrun."""
