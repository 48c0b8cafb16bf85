"""The settings that a script builds: recorded, compared with a checkpoint's, and taken in their place."""
