"""Accelerate: what `accelerator.prepare` returns, in a script's own loop and under a `Trainer`."""
