"""The simulated model. Each element is a hash chain over the steps, so a wrong one stays wrong to the end."""

import functools
import math
from array import array

import numpy as np

from safelaunch import messages as m

LENGTH = 60
WIDTH = 512  # in memory each element is a row of equal numbers, so that the tensors outweigh a checkpoint's other files
STRIDES = (WIDTH, 1)
STATE_BYTES = 2 * 4 * LENGTH * WIDTH
LAYOUTS = ("replicated", "sharded", "hybrid", "zero", "experts")
_PRIME = 16_777_213  # below 2**24, so that a float32 holds every value
_SAMPLED = 16
_KEYS = ("model.weight", "optimizer.state.0.exp_avg")
_EXPERT = "model.expert"  # zeros on every rank at first, and the rank's own from its third step on


def advance(key, values, step, rank):
    """A tensor's elements after `step`, from those before it."""
    if key == _EXPERT:
        return values if step < 3 else [(value * 48271 + step + rank) % _PRIME for value in values]
    return [(value * 48271 + step) % _PRIME for value in values]


@functools.cache
def undisturbed(key, step, rank):
    """The whole tensor after `step` in a run with no fault."""
    if step:
        return advance(key, undisturbed(key, step - 1, rank), step, rank)
    return [0.0 if key == _EXPERT else float(len(key) * LENGTH + index) for index in range(LENGTH)]


def expected(piece, step, rank):
    return undisturbed(piece.key, step, rank)[piece.offsets[0] :][: piece.sizes[0]]


def next_random(state):
    """A rank's own small state, which every step moves on."""
    return (state * 69069 + 1) % (1 << 32)


@functools.cache
def pieces(layout, rank, world_size):
    """What the rank holds, and by key the group of ranks on which torch would keep it equal."""
    shards = {
        "sharded": (world_size, world_size),
        "hybrid": (min(2, world_size), min(2, world_size)),
        "zero": (1, world_size),
    }.get(layout, (1, 1))
    found, replicated = [], {}
    for key, count in zip(_KEYS, shards, strict=True):
        start, stop = (LENGTH * (rank % count + edge) // count for edge in (0, 1))
        found.append(_piece(key, start, stop - start, counted=key.startswith("model")))
        if count < world_size:
            replicated[key] = f"replicas of shard {rank % count}"
    if layout == "experts":
        found.append(_piece(_EXPERT, 0, LENGTH, counted=True))
    return tuple(found), replicated


def is_covered(layout, keys, world_size):
    """Whether these `keys`, by rank, are all of the state."""

    def parts(rank):
        return {(piece, rank if piece.key == _EXPERT else None) for piece in pieces(layout, rank, world_size)[0]}

    held = {part for rank in keys for part in parts(rank) if part[0].key in keys[rank]}
    return held == set().union(*map(parts, range(world_size)))


def _piece(key, start, length, counted):
    box = (LENGTH, WIDTH), (start, 0), (length, WIDTH)
    return m.Piece(key, "float32", *box, 4 * length * WIDTH, _SAMPLED, True, counted=counted)


def to_bytes(values):
    return array("f", values).tobytes()


def to_memory(values):
    return np.repeat(np.array(values, np.float32), WIDTH).tobytes()


def from_memory(memory):
    """A row whose numbers differ gives -1, which no step does."""
    rows = np.frombuffer(memory, np.uint32).reshape(-1, WIDTH)
    return np.where((rows == rows[:, :1]).all(axis=1), rows[:, 0].view(np.float32), -1).tolist()


def is_finite(values):
    return not math.isnan(sum(values))
