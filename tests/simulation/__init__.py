"""Runs the real agents against simulated ranks, time, network, key-value store and storage, from one seed."""
