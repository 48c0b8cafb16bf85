"""What the agent and its workers agree on: messages, the run directory and the checkpoint format."""

__version__ = "0.1.0"
