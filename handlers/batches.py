"""Users' pickled samplers name `EpochSetter` by this module."""

from .data.batches import EpochSetter

__all__ = ["EpochSetter"]
