"""Recognises the objects that keep a state of their own, and reads and writes any kind of random generator."""

from __future__ import annotations

import random
import sys
from collections.abc import Mapping
from typing import Any

import torch

from . import generators


def has_state_dict(value: object) -> bool:
    """Whether it is an instance with both `state_dict` and `load_state_dict`."""
    if isinstance(value, Mapping) and not hasattr(type(value), "state_dict"):
        return False  # where items are attributes, asking for one may add it
    try:
        methods = value.state_dict, value.load_state_dict  # type: ignore[attr-defined]
    except (AttributeError, KeyError):
        return False
    return not isinstance(value, type) and all(map(callable, methods))


def is_generator(value: object) -> bool:
    """Whether it is a random generator of torch, Python or NumPy, and has a state."""
    numpy = sys.modules.get("numpy.random")
    kinds = (torch.Generator, random.Random, *((numpy.Generator, numpy.RandomState) if numpy else ()))
    return isinstance(value, kinds) and not isinstance(value, random.SystemRandom)


def is_bit_generator(value: object) -> bool:
    """Whether it is what a NumPy generator draws its bits from. The functions below take these too."""
    return isinstance(value, getattr(sys.modules.get("numpy.random"), "BitGenerator", ()))


def read_generator(generator: Any) -> Any:
    """Its state: bytes for torch's, a tuple for Python's, and a dictionary for NumPy's."""
    if isinstance(generator, torch.Generator):
        return generators.generator_state(generator)
    if isinstance(generator, random.Random):
        return generator.getstate()
    return generator.get_state(legacy=False) if hasattr(generator, "get_state") else _bits(generator).state


def write_generator(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generators.set_generator_state(generator, state)
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    elif hasattr(generator, "set_state"):
        generator.set_state(state)
    else:
        _bits(generator).state = state


def copy_generator(target: Any, source: Any) -> bool:
    """Make `target` go on as `source` would. False if they draw their bits in different ways."""
    if isinstance(target, random.Random) or hasattr(target, "set_state"):
        write_generator(target, read_generator(source))
    elif type(_bits(target)) is type(_bits(source)):
        _bits(target).__setstate__(_bits(source).__getstate__())  # NumPy 2 keeps the count of spawned children here too
    else:
        return False
    return True


def _bits(generator: Any) -> Any:
    return getattr(generator, "bit_generator", generator)
