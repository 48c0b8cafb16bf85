"""Tests that start real launchers, workers and servers on loopback."""
