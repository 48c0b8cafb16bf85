"""The checkpoints' files that an agent holds in its memory, and their way to the storage."""
