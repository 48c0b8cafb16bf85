"""The folder that `safelaunch exec` puts first on the PYTHONPATH of its command."""
